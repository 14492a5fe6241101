"""The ``FastSVDD`` detector."""

import os
from typing import Any, Self

import torch
from torch import nn

from fastsvdd.fast.streaming import StreamingSphere
from fastsvdd.parameters import require_integer, require_module, require_number


class FastSVDD(StreamingSphere):
    """A sphere whose last layer is solved in closed form: the first choice for tables, embeddings and streams.

    Rows pass through fixed features, and the score is the Mahalanobis distance among those.

    Parameters
    ----------
    width : int
        The number of random features. A backbone brings its own.
    ridge : float or None
        Is added to each feature's variance, as a share of their mean variance. None is 1e-4 for tables and
        sequences, and 0.1 for images and backbones.
    nu : float in [0, 1)
        The share of the training rows to set aside as suspect: those farthest from the features' mean.
    half_life : float or None
        A row's weight halves with every so many rows that follow it. None never forgets.
    backbone : torch.nn.Module, str, path or None
        A frozen network in place of the random features: your own, a fitted ``DeepSVDD``'s ``network_``, or the name
        or folder of a Hugging Face vision model.
    standardize, missing, distributed, false_alarm_rate, device, random_state, verbose
        See docs/reference.md.

    Attributes
    ----------
    center_ : ndarray
        The origin: φ is centred.
    radius_ : float
        The root of ``threshold_``.

    Examples
    --------
    >>> import numpy as np
    >>> rows = np.random.default_rng(0).normal(size=(500, 4))
    >>> FastSVDD(random_state=0).fit(rows).is_anomaly([[0, 0, 0, 0], [0, 9, 0, 0]])
    array([False,  True])
    """

    def __init__(
        self,
        width: int = 512,
        *,
        ridge: float | None = None,
        nu: float = 0.0,
        half_life: float | None = None,
        backbone: nn.Module | str | os.PathLike[str] | None = None,
        standardize: bool | str = True,
        missing: str = "error",
        distributed: bool = False,
        false_alarm_rate: float | None = 0.05,
        device: str | torch.device | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.width = width
        self.ridge = ridge
        self.nu = nu
        self.half_life = half_life
        self.backbone = backbone
        self.standardize = standardize
        self.missing = missing
        self.distributed = distributed
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learns from more rows, as if they had followed the earlier ones in one ``fit``.

        The model then keeps a bounded sample of the rows, also in its file, and sets its threshold from them at the
        rate in force. That replaces the scores of an earlier ``calibrate``. ``nu`` sets aside the new rows that are
        among that share of the sample farthest from the mean. Fewer than 32 rows may wait for the next call.
        """
        return self._continue_with(X)

    @property
    def radius_(self) -> float:
        return self.threshold_**0.5

    def _check_parameters(self) -> None:
        super()._check_parameters()
        require_integer("width", self.width, 1, self._widest)
        require_number("nu", self.nu, 0, 1, "[)")
        if self.ridge is not None:
            require_number("ridge", self.ridge, 0, ends="[)")
        if self.half_life is not None:
            require_number("half_life", self.half_life, 1, ends="[)")
        if self.backbone is not None and not isinstance(self.backbone, str | os.PathLike):
            require_module("backbone", self.backbone)
