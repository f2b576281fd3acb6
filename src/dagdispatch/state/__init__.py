"""All that is kept in Redis. Nothing else talks to it."""
