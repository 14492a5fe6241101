"""Learns what good parts look like, flags scratched ones, and shows where. The parts are drawn here.

It needs no pretrained network. For real photographs of parts, see defects.py.
"""

import numpy as np

import fastsvdd

rng = np.random.default_rng(0)


def washers(count: int) -> np.ndarray:
    """Grey 8-bit images, N×1×48×48, of a ring that lies a little differently in each."""
    y, x = np.mgrid[:48, :48]
    down, across = rng.normal(24, 1, (2, count, 1, 1, 1))
    ring = np.exp(-(((np.hypot(y - down, x - across) - 14) / 5) ** 4))
    return (40 + 150 * ring + rng.normal(0, 4, ring.shape)).astype(np.uint8)


model = fastsvdd.FastSVDD(random_state=0).fit(washers(500))

good, scratched = washers(200), washers(200)
scratched[:, :, 22:24, 34:42] = 90
print(f"good parts flagged: {model.is_anomaly(good).mean():.0%}")
print(f"scratched parts flagged: {model.is_anomaly(scratched).mean():.0%}")
fastsvdd.plot.explanation(model, scratched).figure.savefig("scratch.png")
