"""The command line: click commands and rendering, no logic."""
