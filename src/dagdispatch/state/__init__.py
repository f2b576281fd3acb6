"""All that is kept in Redis. Only the audit has commands of its own."""
