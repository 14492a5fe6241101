"""Deep SVDD's loss as a module, and networks without bias terms, which cannot collapse by learning a constant."""

from fastsvdd.nn.dense import mlp
from fastsvdd.nn.loss import SVDDLoss

__all__ = ["SVDDLoss", "mlp"]
