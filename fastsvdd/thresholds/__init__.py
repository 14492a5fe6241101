"""Thresholds that hold on fresh rows. docs/thresholds.md gives the reasoning."""
