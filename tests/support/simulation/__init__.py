"""Drives the real leader through seeded random histories, on a server in memory."""
