"""What a fit or a score needs from its process: other ranks, torch's settings, warnings and optional packages."""
