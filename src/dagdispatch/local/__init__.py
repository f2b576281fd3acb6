"""The private server, dispatcher and pools behind a client that has no URL."""
