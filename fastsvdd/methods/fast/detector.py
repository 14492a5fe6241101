"""The ``FastSVDD`` detector."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from fastsvdd.core.detector import Detector, SphereTransformer
from fastsvdd.core.model import Model, choose_device
from fastsvdd.data.batches import gathered
from fastsvdd.data.reader import read_rows, with_categories_of
from fastsvdd.data.training import Training
from fastsvdd.methods.fast import method, stream
from fastsvdd.methods.fast.scorer import FastSphere
from fastsvdd.runtime.distributed import Group

_FIXED_BY_FIT = ("width", "standardize", "missing")
_FREE_IN_A_STREAM = ("ridge", "nu", "half_life", "false_alarm_rate")


@dataclass(eq=False, repr=False, kw_only=True)
class FastSVDD(method.Settings, SphereTransformer, Detector):
    """A sphere whose last layer is solved in closed form: the first choice for tables, embeddings and streams.

    Rows pass through fixed features, and the score is the Mahalanobis distance among those. In a table of 128 or
    more columns, such as embeddings, it is the distance from the nearest of many cluster centres.

    Parameters
    ----------
    width : int, default 512
        The number of random features, up to 8,192. A vision model or a network of ``fastsvdd.nn`` brings its own.
        A wide table is projected on so many directions, if it has more columns.
    ridge : float or None, default None
        What is added to each feature's variance, as a share of their mean variance. None is 1e-4 for tables,
        sequences and your own backbone, and 0.1 for images and other backbones.
        A table of one column, or a wide one, gets more.
        With few rows for the features, more is added.
    nu : float in [0, 1), default 0
        The share of the training rows to set aside as suspect: those farthest from the mean.
    half_life : float or None, default None
        A row's weight halves with every so many rows that follow it. None never forgets.
    backbone : torch.nn.Module, str, path or None, default None
        A frozen network in place of the random features: your own, a fitted ``DeepSVDD``'s ``network_``, or the name
        or folder of a Hugging Face vision model.
    standardize : bool or "contrast", default True
        Whether to standardise each column or channel. "contrast" is the paper's normalisation of images.
    missing : "error" or "impute", default "error"
        What an empty cell is: an error, or filled with its column's median and marked.
    distributed : bool, default False
        Whether to fit one model on the rows of all processes in torch.distributed's default group.
    false_alarm_rate : float in (0, 1) or None, default 0.05
        The share of fresh normal rows to flag. None flags what lies beyond all but a share ``nu`` of the training rows.
    device : str, torch.device or None, default None
        Where to compute. None is where the input is.
    random_state : int, NumPy generator or None, default None
        The seed of the features. The global generators are never touched.
    verbose : bool or None, default None
        Whether to show a progress bar. None shows one on a terminal, once work is slow.

    Attributes
    ----------
    threshold_ : float
        A row that scores higher is an anomaly.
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

    def fit(self, X: Any, y: Any = None, *, anomalies: Any = None, groups: Any = None, columns: Any = None) -> Self:
        """Learns from normal rows.

        Parameters
        ----------
        X : array, tensor, path, list of dicts, pandas, polars or Arrow table, or iterable of batches
            The normal rows.
        y : ignored
        anomalies : rows like those of ``X``, optional
            Known anomalies. Rows that resemble them score higher, and other strange rows are still found.
        groups : array of shape (n,), optional
            A label for each row. Whole groups are left out for calibration, so that the rate holds for new groups.
        columns : list of names, optional
            The columns of a table to learn from, whatever their roles.
        """
        return self._fit(X, groups, columns, anomalies=anomalies)

    def partial_fit(self, X: Any, y: Any = None, *, columns: Any = None) -> Self:
        """Learns from more rows ``X``, as if they had followed the earlier ones in one ``fit``. ``y`` is ignored.

        It does not learn isolated strange rows or short bursts of them. A lasting shift is learned, with a warning.
        Without ``half_life`` it forgets nothing.
        The model keeps a bounded sample of the rows, also in its file, and sets its threshold from them at the rate in
        force. Fewer than 32 rows may wait for the next call. The first call gives the columns their roles,
        unless ``columns`` names those to use.
        """
        self._check()
        if self.distributed:
            raise ValueError("partial_fit runs in one process. Call set_params(distributed=False) first.")
        if not hasattr(self, "model_"):
            with (
                self._training(X, columns=columns, fewest_rows=1, is_stream=True) as training,
                method.computing(training, self),
            ):
                return self._adopt(stream.begun(training, self), training)
        if getattr(X, "shape", ())[:1] == (0,):
            return self

        model, X = self.model_, gathered(X)
        sphere = self._require_same_stream(model)
        schema = with_categories_of(model.schema, X)
        rows = read_rows(schema, X)
        digest = (schema.checked_digest(rows) + (model.digest or 0)) % 2**64
        settings = copy.copy(self)
        if self.false_alarm_rate == model.parameters["false_alarm_rate"]:  # Otherwise the caller has set a new one.
            settings.false_alarm_rate = model.calibration.rate
        parameters = model.parameters | {name: getattr(self, name) for name in _FREE_IN_A_STREAM}
        model = replace(model, preparation=replace(model.preparation, schema=schema))
        device = choose_device(self.device, rows)
        new = Training(schema, rows, len(rows), Group(), device, sphere.stream.seed, self.verbose)
        with method.computing(new, settings):
            later = stream.continued(model, new, settings)
        self.model_ = replace(later, parameters=parameters, modules=model.modules, digest=digest)
        return self

    @property
    def radius_(self) -> float:
        return self.threshold_**0.5

    def _require_same_stream(self, model: Model) -> FastSphere:
        sphere = model.scorer
        assert isinstance(sphere, FastSphere)
        changed = [name for name in _FIXED_BY_FIT if getattr(self, name) != model.parameters[name]]
        if (self.backbone is None) != (not hasattr(sphere.hidden, "backbone")):
            changed.append("backbone")
        if changed:
            raise ValueError(f"{changed[0]} has changed since the fit, so partial_fit cannot go on. Call fit.")
        if sphere.stream.is_grouped:
            raise ValueError("partial_fit cannot leave groups out, so it would spoil this model's threshold. Call fit.")
        return sphere
