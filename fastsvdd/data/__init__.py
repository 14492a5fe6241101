"""From what a caller passes as ``X`` to prepared rows. No other part of the package reads input."""
