"""Fused operators for your own training loop, also registered as ``torch.ops.fastsvdd.*``."""

from fastsvdd.ops.loss import one_class_loss, radius_squared, soft_boundary_loss, squared_distance
from fastsvdd.ops.pairwise import kernel_sum, nearest_distance

__all__ = [
    "kernel_sum",
    "nearest_distance",
    "one_class_loss",
    "radius_squared",
    "soft_boundary_loss",
    "squared_distance",
]
