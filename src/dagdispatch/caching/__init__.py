"""The cache: what a task's key covers, and storing and restoring its successes."""
