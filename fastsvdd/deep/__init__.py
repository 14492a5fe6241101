"""``DeepSVDD`` and its training."""
