"""What a pretrained network expects of its pixels."""

from torch import Tensor

from fastsvdd.runtime.files import State

_BICUBIC = 3  # Pillow's code.


def preprocessing_for(processor: State) -> State:
    """An image processor's steps without its crop: the whole image is resized to what the network would have seen."""
    size = processor["crop_size"] if processor.get("do_center_crop") else processor["size"]
    side = size.get("shortest_edge")
    normalises = processor.get("do_normalize", True)
    rescale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    return {
        "size": [side, side] if side else [size["height"], size["width"]],
        "crop": None,
        "bicubic": processor.get("resample") == _BICUBIC,
        "brightest": 255 * rescale,
        "mean": processor["image_mean"] if normalises else [0.0] * 3,
        "deviation": processor["image_std"] if normalises else [1.0] * 3,
    }


def normalised(images: Tensor, preprocessing: State) -> Tensor:
    """N×C×H×W images from 0 to 1 in the network's units. A grey image spreads over the three channels."""
    mean, deviation = (images.new_tensor(preprocessing[name]).reshape(-1, 1, 1) for name in ("mean", "deviation"))
    return ((images * preprocessing["brightest"] - mean) / deviation).expand(-1, 3, -1, -1)
