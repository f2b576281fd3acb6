"""Tasks, graphs, rules and records. It needs only the standard library."""
