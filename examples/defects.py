"""Learns from 20 photographs of good washers, and finds the scratch on another. The photographs are drawn here.

It needs the `backbones` extra, and downloads the default backbone once.
"""

import numpy as np
from PIL import Image, ImageDraw

import fastsvdd

rng = np.random.default_rng(0)


def washer() -> Image.Image:
    """A ring with turning marks, which lies and shines a little differently each time."""
    y, x = np.mgrid[:480, :640]
    radius = np.hypot(y - rng.normal(240, 8), x - rng.normal(320, 8))
    ring = np.clip(60 - abs(radius - 140), 0, 2) / 2
    metal = rng.normal(150, 8) + 8 * np.sin(radius + rng.uniform(0, 6)) + (x - y) / 20
    return Image.fromarray((35 + ring * (metal - 35) + rng.normal(0, 4, ring.shape)).astype(np.uint8))


# These are all known to be good, so nu=0 sets none aside.
inspector = fastsvdd.DefectDetector(nu=0, random_state=0).fit([washer() for _ in range(20)])

good, scratched = washer(), washer()
ImageDraw.Draw(scratched).line((420, 170, 470, 205), fill=90, width=3)
for name, defects in zip(("good", "scratched"), inspector.defects([good, scratched]), strict=True):
    print(f"{name}: {defects}")
inspector.defect_pictures(scratched)[0].save("defect.png")
