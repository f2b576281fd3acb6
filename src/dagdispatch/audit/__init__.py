"""Checks the stored state against the promise, with rules of its own."""
