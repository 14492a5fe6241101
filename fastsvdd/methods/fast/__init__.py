"""``FastSVDD``: fixed features, and a last layer in closed form."""
