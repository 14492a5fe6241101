"""Reading what callers pass as ``X``."""
