"""A supervisor that talks to Redis, a fork server, and the slots' processes that run tasks."""
