"""Turns rows into what a method works on. docs/tables.md gives the reasoning."""
