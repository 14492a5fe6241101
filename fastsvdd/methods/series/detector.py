"""SeriesDetector, and the steps of its fit. docs/series.md describes the method."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastsvdd.core.calibration import AUTO
from fastsvdd.core.detector import Detector
from fastsvdd.core.model import Model, Values, like
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.reader import Read
from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.scaling import LinearScaling
from fastsvdd.data.schema import Accepts, Schema, listed
from fastsvdd.data.training import Training
from fastsvdd.methods.series.cycles import DAY, Job, Season, departures, learn_season
from fastsvdd.methods.series.incidents import inside_scores
from fastsvdd.methods.series.learning import OFTEN, PATTERN_WINDOWS, TrainingSeries, learn_views
from fastsvdd.methods.series.logs import FEWEST_ROWS, Stretch, all_stretches, learn_logs, sources_of
from fastsvdd.methods.series.scorer import Paging, SeriesScorer
from fastsvdd.methods.series.steps import SHORT_GAP, Aligner, Clock, Signals, only_counts, runs_of
from fastsvdd.methods.series.views import Bridging, Views, running_maximum
from fastsvdd.methods.series.watch import SeriesMethods, review
from fastsvdd.runtime import native
from fastsvdd.runtime.parameters import require_number

SHORTEST_RUN = 16
_LONGEST_BRIDGE = 64
_BRIDGED_SHARE = 1 / 8  # Of a window, beside twice what is missing in training.
_WILD_SHARE, _WILD_WIDTHS = 0.005, 10  # A wild value lies this many times the width of all but the outer shares away.
_LASTING_STEPS = 24  # As in csrc/core/series_alarms.cpp.
_LASTING_CAUTION = 2.5  # Lasting evidence stays this many times further from the threshold than training would allow.
_MOST_CALIBRATION_SCORES = 1 << 16
_DAILY_PAGING = Paging(2, 0.1, 0.4)  # A year has so few rows that the threshold can lie much nearer to the noise.

# These belong to `_calibration_scores`, from which the threshold comes.
# An incident spans many rows, so the highest scores of training come from very few events, and the views were scaled
# on those same rows. The k-th highest score is therefore raised by _MARGIN / k^_MARGIN_POWER, which matters when
# training is short or the rate is low. The margin ends at a share of the scores, and is less where their tail (from
# the median to the 99th percentile) is shorter than that of plain noise.
_MARGIN, _MARGIN_POWER, _MARGIN_SHARE = 2.3, 0.6, 0.1
_TAIL_OF_NOISE, _SHORTEST_TAIL = 0.55, 0.15
_JOINED_SHARES = (0.01, 0.06)  # From the one rate to the other, the rows between alarms come to count in full.


@dataclass(eq=False, repr=False, kw_only=True)
class SeriesDetector(SeriesMethods, Detector):
    """Finds incidents in the logs of sensors and servers: when each began and ended, and which channels are to blame.

    It compares windows of every length from 1 to 512 rows with those of healthy logs, and catches spikes, changes of
    shape, rhythm, level and noise, stuck sensors and broken relations between channels. Drift like that in training
    raises nothing. A lasting change raises one incident, which closes when the change has become the baseline.

    Wherever a method takes ``X``, that is a vector, an array of steps by channels, a pandas, polars or Arrow table, a
    pandas series, or a list of such runs. Rows are counted through all the runs. Cells may be empty, and text columns
    are states.

    Parameters
    ----------
    time : str or pair of str, optional
        The column of times, or those of the date and the time of day. By default it is the lone column, pair or pandas
        index that holds times. Times put the rows in order, and show holes and daily or weekly seasons.
    by : str or list of str, optional
        The column, or the columns, that tell machines apart. Each is a series of its own, on its own scale.
    channel : str, optional
        For a long table: the column that names the channel to which each row's value belongs.
    false_alarm_rate : "auto" or float in (0, 1), default "auto"
        "auto" is a threshold for a pager, which a healthy log hardly ever passes. A number is the share of normal rows
        that may lie inside an incident.
    device : str or torch.device, optional
        As for the other detectors, but this one always computes on the CPU, since it goes from one step to the next.
    random_state : int, NumPy generator or None, default 0
        For the choice of the training windows that are kept.
    verbose : bool or None, default None
        Whether to show progress. None shows it for slow work on a terminal.

    Attributes
    ----------
    threshold_ : float
        An incident is raised when ``alarm_score`` rises above it.
    n_features_in_, feature_names_in_
        The channels.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> signal = np.sin(np.arange(3000) / 8) + 0.05 * rng.standard_normal(3000)
    >>> monitor = SeriesDetector().fit(signal[:2000])
    >>> today = signal[2000:].copy()
    >>> today[400] += 2
    >>> max(monitor.incidents(today), key=lambda incident: incident.peak).raised
    400
    """

    time: str | list[str] | None = None
    by: str | list[str] | None = None
    channel: str | None = None
    false_alarm_rate: Any = AUTO
    random_state: Any = 0

    missing = "impute"  # Not a parameter: empty cells are always accepted.
    _fewest_rows = FEWEST_ROWS

    def fit(self, X: Any, y: Any = None, *, columns: Any = None) -> Self:  # type: ignore[override]
        """Learns from healthy logs ``X``, of at least 100 rows. ``y`` is ignored.

        ``columns`` names the channels to watch, whatever their roles.
        """
        self._fit_logs(X, columns)
        return self

    def fit_predict(self, X: Any, y: Any = None, *, columns: Any = None) -> Values:  # type: ignore[override]
        """Fits, and returns −1 for the rows of ``X`` that are flagged without the windows which hold them, else 1."""
        model, scores = self._fit_logs(X, columns)
        return like(X, np.where(scores > model.calibration.threshold, -1, 1))

    def predict(self, X: Any) -> Values:
        """Returns −1 for a row inside an incident of the kind "anomaly", and 1 for any other."""
        return like(X, np.where(review(self._fitted(), X, self.verbose).is_inside, -1, 1))

    def score_samples(self, X: Any) -> Values:
        """Returns minus ``alarm_score``, to which ``offset_`` refers."""
        return -self.alarm_score(X)

    @property
    def _accepts(self) -> Accepts:
        return Accepts(gaps=True, logs=True)

    def _check(self) -> None:
        if self.false_alarm_rate != AUTO:
            require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)

    def _calibrated(self, model: Model, X: Any, rate: Any) -> Model:
        found = review(model, X, self.verbose)
        digest = sum(ArrayRows(stretch.values).survey().digest for stretch, _ in found.spans) % 2**64
        return model.calibrated(found.inside_scores, rate, digest)

    def _fit_logs(self, X: Any, columns: Any) -> tuple[Model, np.ndarray]:
        schema, logs = learn_logs(
            Schema("SeriesDetector", accepts=self._accepts), X, self.time, self.by, self.channel, columns
        )
        with self._training(Read(schema, ArrayRows(np.concatenate([log.values for log in logs])))) as training:
            scorer, unseen, scores = learn_series(training, list(all_stretches(logs)))
            calibration = scorer.calibration(unseen, self.false_alarm_rate)
            # Each machine has a scale of its own, so the scorer does the scaling.
            model = Model(Preparation(training.schema, None, LinearScaling()), scorer, calibration)
        self._adopt(model, training)
        return model, scores[sources_of(logs)]

    def _margins(self, X: Any) -> np.ndarray:
        model = self._fitted()
        return model.calibration.threshold - review(model, X, self.verbose).scores


def learn_series(training: Training, stretches: list[Stretch]) -> tuple[SeriesScorer, np.ndarray, np.ndarray]:
    """The scorer, its calibration scores, and each training row's score without the centres that overlap it."""
    schema = training.schema
    _require_enough(stretches, schema.machine)
    clock = Clock.learn([stretch.times for stretch in stretches if stretch.times]) if schema.time else None
    local = [stretch.times and stretch.times.local for stretch in stretches]
    are_dated, numbers = all(times is not None for times in local), set(range(schema.channels)) - set(schema.categories)
    counters = [at for at in numbers if only_counts([stretch.values[:, at] for stretch in stretches])]
    runs = [Aligner().with_rates(stretch.values, stretch.times, clock, counters) for stretch in stretches]

    jobs, machines = [], {}
    for machine in dict.fromkeys(stretch.machine for stretch in stretches):
        own = [at for at, stretch in enumerate(stretches) if stretch.machine == machine]
        values = machines[machine] = np.concatenate([runs[at] for at in own])
        for channel in numbers:
            times: Any = are_dated and np.concatenate([local[at] for at in own])
            if are_dated and (job := Job.learn(machine, channel, values[:, channel], times)):
                jobs.append(job)
                values[:] = Aligner().without_job(values, times, job)
            _empty_wild_cells(values[:, channel])
        for at in own:
            runs[at], values = np.split(values, [len(runs[at])])

    signals = Signals.learn(machines, schema.categories)
    rows = np.concatenate([signals.of(run, stretch.machine) for run, stretch in zip(runs, stretches, strict=True)])
    seasons, expected = _learn_seasons(rows, np.concatenate(local), clock) if clock and are_dated else ((), [])  # type: ignore[arg-type]

    channel_of = [*signals.channel_of.tolist(), *(int(signals.channel_of[season.column]) for season in seasons)]
    silence = np.array(
        [_longest_silence([stretch.values[:, at] for stretch in stretches]) for at in range(schema.channels)]
    )
    bridges = np.minimum(silence[channel_of], _LONGEST_BRIDGE).astype(np.int64)
    steps, step_of_row, longest_run = _joined_steps(
        departures(rows, seasons, expected), stretches, clock, int(bridges.max())
    )
    missing_share = np.isnan(steps[step_of_row]).mean(axis=0) + _share_of_lost_rows(step_of_row)
    bridging = tuple(map(Bridging, bridges.tolist(), (_BRIDGED_SHARE + 2 * missing_share).tolist()))

    rules, paging = _rules_for(DAY / clock.step if clock and clock.step and are_dated else np.inf)
    predicted = set(range(rows.shape[1]))
    if paging is _DAILY_PAGING:  # A prediction from the same weekday would make each fault echo a week later.
        predicted = set(range(len(channel_of))) - {season.column for season in seasons}
    series = TrainingSeries(steps, bridging, channel_of, rows.shape[1], longest_run, predicted)
    learned, held_out = learn_views(series, training.seed, training.verbose)
    views, scores = _with_lasting_gain(Views(learned, bridging, schema.channels, rules), held_out, len(steps))
    scores, by_row = scores[step_of_row], np.empty(1 + max(stretch.rows.max() for stretch in stretches))
    by_row[np.concatenate([stretch.rows for stretch in stretches])] = inside = inside_scores(scores, paging.quiet_rows)
    scorer = SeriesScorer(counters, jobs, signals, seasons, clock, views, silence, paging)
    return scorer, _calibration_scores(scores, inside), by_row


def _rules_for(rows_a_day: float) -> tuple[dict[str, float], Paging]:
    """In a slow log an incident closes after a quiet day, and a change is the baseline after 8 days or 64 rows."""
    rules = native.module.default_series_rules()
    quiet_rows = round(np.clip(rows_a_day, 2, rules["block_steps"]))
    if quiet_rows < rules["block_steps"]:  # Even the shortest windows would hold a fault for days.
        rules |= {"block_steps": max(quiet_rows, PATTERN_WINDOWS[0]), "short_reach": 2}
    return rules, Paging(quiet_rows) if rows_a_day > 2 else _DAILY_PAGING


def _empty_wild_cells(values: np.ndarray) -> None:
    """A few sentinels, such as −999 or 65535, would make everything else look small."""
    if len(known := values[np.isfinite(values)]):
        low, high = np.quantile(known, [_WILD_SHARE, 1 - _WILD_SHARE])
        is_wild = np.abs(values - low) > _WILD_WIDTHS * (high - low)
        if high > low and len(runs_of(is_wild)) < OFTEN:
            values[is_wild] = np.nan


def _calibration_scores(scores: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The training rows' scores with a margin, thinned evenly if they are very many.

    Rows between the alarms of an incident count towards the rate. They do not among the highest scores, where one
    burst, which may well be a fault, would otherwise use up the whole rate.
    """
    own, inside, ranks = np.sort(scores)[::-1], np.sort(inside)[::-1], np.arange(1, len(scores) + 1)
    tail = np.clip(own[len(own) // 100] - own[len(own) // 2], _SHORTEST_TAIL, _TAIL_OF_NOISE)
    fading = np.maximum(1 - ranks / (_MARGIN_SHARE * len(scores)), 0)
    falling = own + fading * _MARGIN * tail / _TAIL_OF_NOISE / ranks**_MARGIN_POWER
    falling += np.interp(ranks / len(scores), _JOINED_SHARES, (0, 1)) * (inside - own)
    return falling[:: -(-len(scores) // _MOST_CALIBRATION_SCORES)]


def _require_enough(stretches: list[Stretch], by: list[str]) -> None:
    filled = [int(np.isfinite(stretch.values).any(axis=1).sum()) for stretch in stretches]
    if sum(filled) < FEWEST_ROWS:
        raise ValueError(
            f"SeriesDetector needs at least {FEWEST_ROWS} rows with values, but X has {sum(filled)}. It does best with "
            "a few thousand, which cover several of the series' longest cycles."
        )
    if max(filled) < SHORTEST_RUN:
        hint = "Is X a list of rows, and not of runs?" if not by else f"Does {listed(by)} name machines?"
        raise ValueError(
            f"SeriesDetector needs a series of at least {SHORTEST_RUN} rows, but the longest has {max(filled)}. {hint}"
        )


def _learn_seasons(rows: np.ndarray, times: np.ndarray, clock: Clock) -> tuple[tuple[Season, ...], list[np.ndarray]]:
    step = clock.step or clock.longest_interval / SHORT_GAP
    found = [own for column, values in enumerate(rows.T) if (own := learn_season(column, values, times, step))]
    return tuple(season for season, _ in found), [expected for _, expected in found]


def _longest_silence(runs: list[np.ndarray]) -> float:
    """The most empty cells in a row that are no incident. A channel that training never filled cannot go missing."""
    is_empty = list(map(np.isnan, runs))
    if all(map(np.all, is_empty)):
        return np.inf
    gaps = [end - begin for flags in is_empty for begin, end in runs_of(flags)]
    usual = 3 * np.quantile(gaps, 0.9, method="higher") if len(gaps) >= OFTEN else 0
    return float(max(SHORT_GAP, usual))


def _joined_steps(
    rows: np.ndarray, stretches: list[Stretch], clock: Clock | None, longest_bridge: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The steps of all stretches with a break after each, each row's step, and the most rows of one stretch."""
    parts, step_of_row, steps_before = [], [], 0
    separator = np.full((longest_bridge + 1, rows.shape[1]), np.nan)
    for stretch in stretches:
        own, rows = np.split(rows, [len(stretch.rows)])
        steps, of_row, _ = Aligner().align(own, stretch.times, clock, longest_bridge)
        step_of_row.append(steps_before + np.arange(len(steps))[of_row])
        parts += [steps, separator]
        steps_before += len(steps) + len(separator)
    return np.ascontiguousarray(np.concatenate(parts)), np.concatenate(step_of_row), max(map(len, parts[::2]))


def _share_of_lost_rows(step_of_row: np.ndarray) -> float:
    skipped = np.diff(step_of_row).clip(1) - 1
    lost = int(skipped[skipped <= SHORT_GAP].sum())
    return lost / (lost + len(step_of_row))


def _with_lasting_gain(views: Views, values: np.ndarray, steps: int) -> tuple[Views, np.ndarray]:
    """Where training has many spikes, lasting evidence counts for more. Also returns the steps' scores."""

    def scores_of(views: Views) -> np.ndarray:
        return views.score(values, 0, steps, views.new_memory(), np.inf, is_new_machine=False)[0]

    lasting = -running_maximum(-(scores := scores_of(views)), _LASTING_STEPS)
    gain = float(np.quantile(scores, 0.99) / max(np.quantile(lasting, 0.995), 1) / _LASTING_CAUTION)
    if gain <= 1:
        return views, scores
    views = replace(views, lasting_gain=gain)
    return views, scores_of(views)
