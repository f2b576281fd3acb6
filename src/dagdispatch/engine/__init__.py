"""The state machine of runs. It does no I/O, and needs only the standard library."""
