"""Options that the tests and the benchmarks share."""

pytest_plugins = ["benchmarks.support.plugin"]
