"""Priorities, `plan` and the library's `get_ready`. It needs only the standard library."""
