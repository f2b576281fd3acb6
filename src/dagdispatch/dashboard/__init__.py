"""What the processes serve over HTTP: the dashboard, metrics and health checks."""
