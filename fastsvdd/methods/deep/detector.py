"""The ``DeepSVDD`` detector."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import nn

from fastsvdd.core.calibration import no_lower_than
from fastsvdd.core.detector import Detector, SphereTransformer
from fastsvdd.core.fitting import read_anomalies
from fastsvdd.core.model import Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.splits import hold_out, thinned
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.training import Training
from fastsvdd.methods.deep import method
from fastsvdd.methods.deep.networks import for_standardised_rows, without_redundant_copies
from fastsvdd.methods.deep.trainers import StreamedRows
from fastsvdd.runtime.values import read_only

_OWN_ROWS = 512  # Of the fitted rows, whose scores set a floor under the threshold.


@dataclass(eq=False, repr=False, kw_only=True)
class DeepSVDD(method.Settings, SphereTransformer, Detector):
    """Deep SVDD (Ruff et al., 2018): a network is trained to map normal rows close to a fixed centre.

    The built-in networks are a trained branch minus a frozen random one. The first learns to cancel the second only
    where there are rows, so they cannot collapse to a constant, however long they train.

    Parameters
    ----------
    objective : "one-class" or "soft-boundary"
        Minimise the mean squared distance, or the radius of a sphere that may leave a share ``nu`` outside.
    nu : float in (0, 1]
        At most this share of the fitted rows lies outside ``radius_``.
    layers : tuple of int or None
        The layers' widths, the last being the output. For images and sequences the others are channels.
        None chooses from the input's shape.
    network : torch.nn.Module or None
        Your own network, in place of ``layers``. A copy is trained, on scaled float32 rows.
        Layers that are frozen or in eval mode stay so. If it starts to collapse, training stops with a warning
        and keeps the last sound weights. ``nn.WithFrozenBranch`` prevents that.
    epochs : int or None
        0 only calibrates a trained ``network``, which gets the rows unchanged. Pass rows that it did not train on.
        None trains for about 600 steps. On a large table a built-in network then goes on while its loss still falls,
        for up to ten passes over the rows, and an epoch is a sample of 50 batches.
    pretrain_epochs : int
        First train a built-in network as an autoencoder's encoder.
    batch_size : int
        The most rows in one step of Adam.
    learning_rate : float or None
        None is 0.003 for a built-in dense network, less on very wide tables, and 0.001 for any other network.
    weight_decay : float
        The weight of the objective's L2 term.
    learning_rate_drop : float in (0, 1) or None
        The share of the epochs after which the learning rate falls tenfold.
    anomaly_weight : float
        Deep SAD's η, for ``fit(X, anomalies=...)``.
    standardize : bool or "contrast", default True
        Whether to standardise each column or channel. "contrast" is the paper's normalisation of images.
    missing : "error" or "impute", default "error"
        What an empty cell is: an error, or filled with its column's median and marked.
    distributed : bool, default False
        Whether to train one network on the rows of all processes in torch.distributed's default group.
    false_alarm_rate : float in (0, 1) or None, default 0.05
        The share of fresh normal rows to flag. None holds no rows out, and flags what lies outside ``radius_``.
    device : str, torch.device or None, default None
        Where to train and score. None is where the input is.
    random_state : int, NumPy generator or None, default None
        The seed of the first weights and of the batches. The global generators are never touched.
    verbose : bool or None, default None
        Whether to show a progress bar. None shows one on a terminal, once work is slow.

    Attributes
    ----------
    network_ : torch.nn.Module
        The trained network, on the CPU. It takes standardised rows, and is φ without its last coordinate.
    center_ : ndarray
        The centre. Its last coordinate is 0, and belongs to the distance outside the training range.
    radius_ : float
    loss_curve_ : ndarray
        Each epoch's mean loss, without the weight decay.
    validation_curve_ : ndarray
        Each epoch's AUC on the ``validation`` rows, from 0 to 1. It is empty without them.

    Examples
    --------
    >>> rows = np.random.default_rng(0).normal(size=(500, 4))
    >>> DeepSVDD(random_state=0).fit(rows).is_anomaly([[0, 0, 0, 0], [0, 9, 0, 0]])
    array([False,  True])
    """

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        anomalies: Any = None,
        validation: Any = None,
        groups: Any = None,
        columns: Any = None,
    ) -> Self:
        """Learns from normal rows.

        Parameters
        ----------
        X : array, tensor, table, Dataset, DataLoader or other iterable of batches
            The normal rows, sequences or images. Batches of arrays are read anew for each epoch, if they can be.
        y : ignored
        anomalies : rows like those of ``X``, optional
            Known anomalies, which are pushed away from the centre (Deep SAD).
        validation : (rows, labels), optional
            Labelled rows that are not among the others. A label of 1 or true is an anomaly, and 0 or false a normal
            row. The model keeps the weights of the epoch with the best AUC on them.
        groups : array of shape (n,), optional
            A label for each row. Whole groups are held out for calibration, so that the rate holds for new groups.
        columns : list of names, optional
            The columns of a table to learn from, whatever their roles.
        """
        return self._fit(X, groups, columns, anomalies=anomalies, validation=validation)

    def _learn(self, training: Training, anomalies: Any = None, validation: Any = None) -> Model:
        rate, known = self.false_alarm_rate, read_anomalies(training, anomalies).rows
        fitted, held = (training, training) if rate is None else hold_out(training, rate)
        given: Any = training.rows
        epochs = fitted.rows
        batches = getattr(given, "batches", None)
        # The default schedule may end before a pass over a large table does, and the sample stands for all of it.
        is_enough = batches and self.epochs is None and len(given) < given.seen and len(given.shape) == 2
        if batches and not is_enough and not isinstance(batches.given, Iterator):
            fitted, held, passes = batches.divided(given, fitted, held)
            epochs = StreamedRows(passes, fitted, len(fitted) + given.seen - len(given))
        if self._only_calibrates and len(given.shape) == 4 and str(given.dtype).endswith("uint8"):
            raise ValueError(
                "X is uint8, and a trained network may take such images from 0 to 1 or from 0 to 255. Pass them as "
                "the floats that yours takes, such as X / 255 or X.float(), here and when you score."
            )
        unscaled = self._only_calibrates or method.takes_token_ids(self.network, fitted)
        standardize = False if unscaled and self.standardize is True else self.standardize
        clipped = self.network is None or bool(standardize)  # A caller's network may not have met clipped values.
        preparation = Preparation.for_network(fitted, standardize, ranks=True, own_module=self.network is not None)
        preparation = without_redundant_copies(preparation, fitted)
        unseen = PreparedRows(held, preparation, clipped)
        sphere = method.train(PreparedRows(fitted, preparation, clipped), epochs, unseen, known, validation, self)
        if rate is None:
            return Model(preparation, sphere, sphere.own_boundary())
        own = PreparedRows(fitted.subset(thinned(fitted.typical(np.arange(len(fitted))), _OWN_ROWS)), preparation)
        scores = no_lower_than(*(training.ranks.join(rows.scores(sphere)) for rows in (own, unseen)))
        return Model(preparation, sphere, sphere.calibration(scores, rate))

    @property
    def network_(self) -> nn.Module:
        model: Any = self.model_
        return model.scorer.once("network_", lambda: for_standardised_rows(model.scorer.mapping(), model.preparation))

    @property
    def radius_(self) -> float:
        return math.sqrt(self._scorer.radius_squared)

    @property
    def loss_curve_(self) -> np.ndarray:
        return read_only(self._scorer.loss_curve)

    @property
    def validation_curve_(self) -> np.ndarray:
        return read_only(self._scorer.validation_curve)
