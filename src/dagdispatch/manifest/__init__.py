"""From a file, or a graph built in code, to checked tasks."""
