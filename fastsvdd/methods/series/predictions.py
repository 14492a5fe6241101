"""Linear predictions of a channel: from its own past, and from the other channels. Their errors are views."""

import numpy as np

from fastsvdd.methods.series.views import Term

LAGS = 8
MOST_PARTNERS = 4
MOST_STEPS = 20_000  # A sample of this size fixes a few coefficients well enough.
RIDGE = 1e-3  # Relative to the mean square of the predictors.
MOST_UNEXPLAINED = 0.5  # The share of a channel's variance that a relation may leave.
LEAST_GAIN = 0.1  # A further partner must remove this share of what is left.


def surprise(values: np.ndarray, column: int) -> tuple[Term, ...]:
    """The error in predicting a step's change from the changes before it. Neither a level nor a trend affects it."""
    changes = np.lib.stride_tricks.sliding_window_view(np.diff(values), LAGS)[:, ::-1]
    changes = _sample(changes)
    changes = changes[np.isfinite(changes).all(axis=1)]
    if len(changes) < 4 * LAGS:
        return Term(column, 0, 1), Term(column, 1, 1, -1.0)
    gram = np.cov(changes.T)
    ridge = (RIDGE * gram[0, 0] + 1e-30) * np.eye(LAGS - 1)
    of_changes = np.r_[1, -np.linalg.solve(gram[1:, 1:] + ridge, gram[1:, 0])]
    return tuple(Term(column, lag, 1, weight) for lag, weight in enumerate(np.convolve(of_changes, [1, -1]).tolist()))


def relations(steps: np.ndarray) -> dict[int, tuple[Term, ...]]:
    """For each channel that a few others predict well, the error of that prediction.

    Two channels that merely drift at the same time look related. So a relation counts only if, learned on either half
    of the steps, it holds on the other.
    """
    if steps.shape[1] < 2:
        return {}
    sample = _sample(steps)
    halves = [_Moments(half) for half in np.array_split(sample, 2)]
    whole = _Moments(sample)
    found = {}
    for channel in range(steps.shape[1]):
        if not (partners := whole.best_partners(channel)):
            continue
        columns = [channel, *partners]
        error = sum(one.error(columns, other) for one, other in (halves, halves[::-1]))
        if error < MOST_UNEXPLAINED * sum(half.covariance[channel, channel] for half in halves):
            weights = whole.weights(columns).tolist()
            found[channel] = tuple(Term(column, 0, 1, weight) for column, weight in zip(columns, weights, strict=True))
    return found


class _Moments:
    """Means and covariances. A missing value counts as the mean, which only makes relations look weaker."""

    def __init__(self, steps: np.ndarray) -> None:
        known = np.isfinite(steps)
        self.mean = np.where(known, steps, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        centered = np.where(known, steps - self.mean, 0)
        self.covariance = centered.T @ centered / max(known.any(axis=1).sum(), 1)

    def best_partners(self, channel: int) -> list[int]:
        """The channels that predict this one, each chosen for what it adds to those before it."""
        partners: list[int] = []
        with_channel, variances = self.covariance[channel].copy(), self.covariance.diagonal() + RIDGE
        directions = np.empty((0, len(variances)))
        while len(partners) < MOST_PARTNERS:
            gains = with_channel**2 / np.maximum(variances, RIDGE)
            gains[[channel, *partners]] = 0
            best = int(gains.argmax())
            if gains[best] <= LEAST_GAIN * variances[channel]:
                break
            # One step of a Cholesky factorisation removes what the new partner explains.
            direction = (self.covariance[best] - directions[:, best] @ directions) / np.sqrt(variances[best])
            with_channel -= direction[channel] * direction
            variances -= direction**2
            directions = np.vstack([directions, direction])
            partners.append(best)
        return partners

    def weights(self, columns: list[int]) -> np.ndarray:
        """The weights of the error in predicting the first column from the others."""
        block = self.covariance[np.ix_(columns, columns)]
        return np.r_[1, -np.linalg.solve(block[1:, 1:] + RIDGE * np.eye(len(columns) - 1), block[1:, 0])]

    def error(self, columns: list[int], learned_on: "_Moments") -> float:
        """The mean square error, on these steps, of the prediction that was learned on the others."""
        weights = learned_on.weights(columns)
        bias = weights @ (self.mean - learned_on.mean)[columns]
        return float(weights @ self.covariance[np.ix_(columns, columns)] @ weights + bias**2)


def _sample(rows: np.ndarray) -> np.ndarray:
    """Evenly spread rows. The spacing is irregular, so that it cannot keep time with a period of the series."""
    if len(rows) <= MOST_STEPS:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), MOST_STEPS, replace=False))]
