"""Drives the real engine through seeded random histories, against a model of the store."""
