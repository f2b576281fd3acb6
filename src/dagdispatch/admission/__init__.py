"""Which ready tasks start now, within slots and limits. It needs only the standard library."""
