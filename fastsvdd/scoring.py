"""Judges a detector on labelled rows, for scikit-learn's searches."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score


def auc_scorer(estimator: Any, X: Any, y: Any) -> float:
    """Returns the area under the ROC curve. Pass it as ``scoring=``, where ``"roc_auc"`` would pick the worst model.

    Parameters
    ----------
    estimator : fitted detector, or a pipeline that ends in one
    X : rows
    y : array of shape (n,)
        1 or true for an anomaly, and 0 or false for a normal row.
    """
    labels = np.asarray(y)
    if not np.isin(labels, (0, 1)).all():
        raise ValueError(
            "auc_scorer needs labels of 1 or true for an anomaly and 0 or false for a normal row. For scikit-learn's "
            "−1 and 1, use scoring='roc_auc'."
        )
    return float(roc_auc_score(labels == 1, np.clip(-np.asarray(estimator.score_samples(X)), -1e300, 1e300)))
