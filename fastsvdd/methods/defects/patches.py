"""Cuts a photograph into patches, and describes each."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from fastsvdd.data.images import ImageRows, resized
from fastsvdd.methods.backbones.patch_network import PatchNetwork
from fastsvdd.runtime.parameters import require_integer
from fastsvdd.runtime.torch_settings import full_precision

# Attention costs the square of the number of patches, so a larger image is seen in tiles.
_MOST_PATCHES_AT_ONCE = 640
_TILE_SIDE, _OVERLAP = 22, 2  # In patches. A tile sees so many beyond its side, and their features are not used.
_LARGEST_SIZE = 6000  # The features of one photograph then take about a gigabyte.
_DECODED_AREA = 4  # Times the area that is seen. A JPEG that is decoded at that size looks the same as a whole one.
_COLOUR_WEIGHT = 1.0  # Backbones are trained to ignore brightness and hue, so a patch's mean colour is added.

Grids = list[Tensor]  # For each depth of the backbone, rows × columns × features.


def require_size(size: int) -> None:
    require_integer("size", size, 1, _LARGEST_SIZE)


def seen_size(own: tuple[int, int], size: int, patch: int) -> tuple[int, int]:
    """The width and height, in whole patches, that have about the photograph's aspect and the area ``size``²."""
    patches = (size / patch) ** 2
    short = max(1, round((patches * min(own) / max(own)) ** 0.5))
    long = max(1, round(patches / short))
    return (long * patch, short * patch) if own[0] > own[1] else (short * patch, long * patch)


def read_pixels(rows: ImageRows, index: int, size: int, patch: int) -> tuple[Tensor, tuple[int, int]]:
    """A photograph as the C×H×W pixels that the backbone sees, and its own width and height."""
    photograph = rows.read(index, _DECODED_AREA * size**2)
    return torch.tensor(resized(photograph, rows.levels, seen_size(photograph.size, size, patch))), photograph.size


def describe_one(network: PatchNetwork, pixels: Tensor, device: str) -> Grids:
    with torch.no_grad(), full_precision(device):
        return [grids[0] for grids in describe(network, pixels[None].to(device))]


def describe(network: PatchNetwork, images: Tensor) -> list[Tensor]:
    """The features of N×C×H×W images: for each depth, N × rows × columns × features."""
    patch = network.patch
    rows, columns = images.shape[2] // patch, images.shape[3] // patch
    if rows * columns <= _MOST_PATCHES_AT_ONCE:
        depths = network(images)
    else:
        bands = [[_tile(network, images, down, across) for across in _spans(columns)] for down in _spans(rows)]
        depths = [
            torch.cat([torch.cat([tile[depth] for tile in band], 2) for band in bands], 1)
            for depth in range(len(network.depths))
        ]
    colours = _COLOUR_WEIGHT * functional.avg_pool2d(images, patch).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    return [torch.cat([features, colours], -1) for features in depths]


def _spans(patches: int) -> list[tuple[int, int]]:
    count = -(-patches // _TILE_SIDE)
    return list(pairwise(patches * at // count for at in range(count + 1)))


def _tile(network: PatchNetwork, images: Tensor, down: tuple[int, int], across: tuple[int, int]) -> list[Tensor]:
    top, left, patch = max(0, down[0] - _OVERLAP), max(0, across[0] - _OVERLAP), network.patch
    seen = images[:, :, top * patch : (down[1] + _OVERLAP) * patch, left * patch : (across[1] + _OVERLAP) * patch]
    return [part[:, down[0] - top : down[1] - top, across[0] - left : across[1] - left] for part in network(seen)]
