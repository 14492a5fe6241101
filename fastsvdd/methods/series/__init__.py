"""SeriesDetector: from the logs of sensors and servers to incidents."""
