"""The strangest rows of one unlabelled table."""
