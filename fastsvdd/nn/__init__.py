"""Deep SVDD's loss as a module, and networks without bias terms, which cannot collapse by learning a constant."""

from fastsvdd.nn.convolutional import cifar10_lenet, image_network, mnist_lenet, sequence_network
from fastsvdd.nn.layers import WithFrozenBranch, mlp
from fastsvdd.nn.loss import SVDDLoss

__all__ = ["SVDDLoss", "WithFrozenBranch", "cifar10_lenet", "image_network", "mlp", "mnist_lenet", "sequence_network"]
