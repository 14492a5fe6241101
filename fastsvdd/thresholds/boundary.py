"""Scores relative to a sphere's own boundary."""

import numpy as np
import torch
from torch import Tensor


class Boundary(torch.nn.Module):
    """d − R², and exactly 0 within ``margin`` of it: rounding never moves a row on the sphere to the outside."""

    def __init__(self, radius_squared: float, margin: float) -> None:
        super().__init__()
        self.radius_squared, self.margin = float(radius_squared), float(margin)

    def forward(self, distances: Tensor) -> Tensor:
        scores = distances - distances.new_tensor(self.radius_squared)
        return torch.where(scores.abs() > self.margin, scores, scores - scores.detach())  # The gradient stays.

    def on_host(self, distances: np.ndarray) -> np.ndarray:
        scores = distances - self.radius_squared
        scores[np.abs(scores) <= self.margin] = 0
        return scores
