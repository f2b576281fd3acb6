"""The process that feeds the engine and commits what it decides."""
