"""Reads the files that people have, a batch of rows at a time."""
