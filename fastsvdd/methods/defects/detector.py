"""The ``DefectDetector`` detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fastsvdd.core.detector import Detector, Values, like
from fastsvdd.core.model import Model, choose_device
from fastsvdd.data.images import ImageRows
from fastsvdd.data.schema import Accepts
from fastsvdd.data.training import Training
from fastsvdd.methods.defects import fitting
from fastsvdd.methods.defects.findings import Defect, Finding, picture
from fastsvdd.methods.defects.scorer import DefectScorer


@dataclass(eq=False, repr=False, kw_only=True)
class DefectDetector(fitting.Settings, Detector):
    """Finds and shows defects in photographs of parts, after seeing only good ones.

    A pretrained network describes each patch of a photograph. A patch's score is its distance from the nearest patches
    of the good photographs, and a photograph's is the mean of its four strangest patches.

    ``X`` is a folder, whose images come in the order of their sorted paths; a list of paths, Pillow images or arrays of
    any sizes; one of those; or an N×C×H×W array or dataset. Images may be grey, and have 8 or 16 bits or floats.

    Parameters
    ----------
    backbone : str or path
        A Hugging Face model's name, or its folder. Its weights go into the model's file.
    size : int
        Photographs are seen whole, at their own aspect, with the area of a square of this side in pixels. A defect
        should then be at least 4 pixels wide. The time grows with that area.
    nu : float in [0, 0.5]
        The largest share of the training photographs that may be set aside because they look defective. 0 trusts all.
    false_alarm_rate : float in (0, 1)
        The share of good parts that may be flagged. 5% needs 19 photographs, and 1% needs 99.
    device : str, torch.device or None
        Where the network runs. None is the CPU.
    random_state : int, numpy.random.Generator or None
        Seeds the choice of the patches that are remembered.
    verbose : bool or None
        Whether to show progress bars. None shows them for slow work on a terminal.

    Attributes
    ----------
    threshold_ : float
        A photograph with a higher score is flagged, and has boxes.
    suspects_ : ndarray
        The positions of the training photographs that were set aside.

    Examples
    --------
    >>> inspector = DefectDetector().fit("good/")  # doctest: +SKIP
    >>> inspector.defects("today/")  # doctest: +SKIP
    [[], [Defect(left=212, top=96, right=260, bottom=141, score=0.31)]]
    """

    missing = "error"
    _fewest_rows = 1

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> Values:
        """Fits, and returns −1 for the photographs that are flagged when they are left out, and 1 for the others.

        ``options`` are those of ``fit``.
        """
        with self._training(X, **options) as training:
            model, unseen_scores = fitting.fit(training, self, scores_all=True)
        self._adopt(model, training)
        return like(X, np.where(unseen_scores > model.calibration.threshold, -1, 1))

    def defect_maps(self, X: Any) -> list[np.ndarray]:
        """Returns, for each photograph of ``X``, a float32 H×W array of its own size. Higher is stranger."""
        return [finding.heat_map() for finding in self._findings(self._fitted(), X)]

    def defects(self, X: Any) -> list[list[Defect]]:
        """Returns, for each photograph of ``X``, its defects as (left, top, right, bottom, score), the strangest first.

        Boxes are in the photograph's own pixels, and end before ``right`` and ``bottom``. A photograph has at least one
        if ``is_anomaly`` flags it, and otherwise none.
        """
        model = self._fitted()
        return [finding.defects(model.calibration.threshold) for finding in self._findings(model, X)]

    def defect_pictures(self, X: Any) -> list[Image.Image]:
        """Returns, for each photograph of ``X``, a Pillow image with its boxes and, beside them, its heat map."""
        model = self._fitted()
        rows, threshold = model.read(X), model.calibration.threshold
        assert isinstance(rows, ImageRows)
        findings = enumerate(self._findings(model, rows))
        return [picture(rows, row, finding, threshold) for row, finding in findings]

    def explain(self, X: Any) -> Any:
        """Returns ``defect_maps(X)``, with each map scaled to a sum of 1."""
        return [heat / heat.sum() for heat in self.defect_maps(X)]

    @property
    def suspects_(self) -> np.ndarray:
        return np.array(self._scorer.suspects, np.int64)

    @property
    def _accepts(self) -> Accepts:
        return Accepts(categories=False, sequences_and_images=True, any_size=True)

    def _learn(self, training: Training) -> Model:
        return fitting.fit(training, self)[0]

    def _findings(self, model: Model, X: Any) -> Iterator[Finding]:
        assert isinstance(model.scorer, DefectScorer)
        rows = model.read(X)
        return model.scorer.findings(rows, choose_device(self.device, rows), self.verbose)
