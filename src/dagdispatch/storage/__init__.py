"""Bytes, named by their content: shipped code, tasks' files, whole logs and large results."""
