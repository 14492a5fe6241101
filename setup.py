"""Builds the native module with CMake. The package's metadata is in pyproject.toml."""

from setuptools import setup

setup(cmake_source_dir=".")
