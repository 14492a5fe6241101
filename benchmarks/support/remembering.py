"""Lets an accuracy study go through the whole public path, and still run a frozen backbone once for each image."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch


@contextmanager
def remembering(network_class: type) -> Iterator[None]:
    """Inside the block, all networks of the class must have the same weights."""
    forward, known = network_class.forward, {}

    def recall(network, images):
        keys = [(image.shape, hashlib.sha256(image.contiguous().numpy()).digest()) for image in images]
        for key, image in zip(keys, images, strict=True):
            if key not in known:
                known[key] = forward(network, image[None])
        outputs = [known[key] for key in keys]
        return list(map(torch.cat, zip(*outputs, strict=True))) if isinstance(outputs[0], list) else torch.cat(outputs)

    with mock.patch.object(network_class, "forward", recall):
        yield
