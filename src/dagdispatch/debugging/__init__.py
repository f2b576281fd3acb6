"""Replaying one task of a run in the user's own terminal."""
