"""The Python API for submitting, watching and steering runs."""
