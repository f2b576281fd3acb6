"""Every question that the command line, the page and `Client` ask about runs and the fleet."""
