"""SeriesDetector, and the steps of its fit. docs/series.md describes the method."""

from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np

from fastsvdd.core.calibration import AUTO
from fastsvdd.core.detector import Detector
from fastsvdd.core.model import Model, Values, like
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.reader import Read
from fastsvdd.data.rows import FEW, ArrayRows
from fastsvdd.data.scaling import LinearScaling
from fastsvdd.data.schema import Accepts, Schema, listed
from fastsvdd.data.training import Training
from fastsvdd.methods.series.cycles import DAY, Job, learn_season
from fastsvdd.methods.series.incidents import inside_scores
from fastsvdd.methods.series.learning import OFTEN, SHORTEST_PATTERN, TrainingSeries, relations
from fastsvdd.methods.series.logs import FEWEST_ROWS, Stretch, all_stretches, learn_logs, places_in
from fastsvdd.methods.series.scorer import Paging, SeriesScorer
from fastsvdd.methods.series.steps import SHORT_GAP, USUAL_GAPS, Aligner, Clock, Signals, runs_of
from fastsvdd.methods.series.views import Views
from fastsvdd.methods.series.watch import SeriesMethods, review
from fastsvdd.runtime import native
from fastsvdd.runtime.parameters import require_number
from fastsvdd.runtime.reporting import progress

SHORTEST_RUN = 16
_LONGEST_BRIDGE = 64
_BRIDGED_SHARE = 1 / 8  # Of a window, beside twice what is missing in training.
_WILD = 10  # A wild value is this many times as far from the median as any tame one, and as rare.
_MOST_CALIBRATION_SCORES = 1 << 16
_DAILY_PAGING = Paging(2, 0.1, 0.4)  # A year has so few rows that the threshold can lie much nearer to the noise.

# An incident spans many rows, so the highest scores of training come from very few events, and the views were scaled
# on those same rows. The k-th highest score is therefore raised by _MARGIN / k^_MARGIN_POWER, which matters when
# training is short or the rate is low. That is in units of the scores' tail, from their median to their 99th
# percentile, up to the tail of plain noise.
_MARGIN, _MARGIN_POWER, _LONGEST_TAIL = 3.8, 0.6, 0.55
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
    _accepts = Accepts(gaps=True, logs=True)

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
        return like(X, np.where(self._review(X).is_inside, -1, 1))

    def score_samples(self, X: Any) -> Values:
        """Returns minus ``alarm_score``, to which ``offset_`` refers."""
        return -self.alarm_score(X)

    def _check(self) -> None:
        if self.false_alarm_rate != AUTO:
            require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)

    def _calibrated(self, model: Model, X: Any, rate: Any) -> Model:
        found = review(model, X, self.verbose)
        digest = sum(ArrayRows(part.stretch.values).survey().digest for part in found.parts) % 2**64
        return model.calibrated(found.inside_scores, rate, digest)

    def _fit_logs(self, X: Any, columns: Any) -> tuple[Model, np.ndarray]:
        schema, logs = learn_logs(
            Schema("SeriesDetector", accepts=self._accepts), X, self.time, self.by, self.channel, columns
        )
        with self._training(Read(schema, ArrayRows(np.concatenate([log.values for log in logs])))) as training:
            scorer, scores = learn_series(training, stretches := all_stretches(logs))
            inside = inside_scores(scores, scorer.paging.quiet_rows)
            calibration = scorer.calibration(_calibration_scores(scores, inside), self.false_alarm_rate)
            # Each machine has a scale of its own, so the scorer does the scaling.
            model = Model(Preparation(schema, None, LinearScaling()), scorer, calibration)
        self._adopt(model, training)
        return model, inside[places_in(stretches, logs)]

    def _margins(self, X: Any) -> np.ndarray:
        return self.threshold_ - self._review(X).scores


def learn_series(training: Training, stretches: list[Stretch]) -> tuple[SeriesScorer, np.ndarray]:
    """The scorer, and the score of each of the stretches' rows without the centres that overlap it."""
    schema, (names, *_, runs, times) = training.schema, zip(*stretches, strict=True)
    _require_enough(runs, schema.machine)
    clock, ends = Clock.learn(times) if schema.time else None, np.cumsum([*map(len, runs)])
    local = np.concatenate([np.full(len(run), own and own.local, float) for run, own in zip(runs, times, strict=True)])

    # Counters become rates, and then each machine's jobs and wild values become empty cells.
    numbers = [at for at in range(schema.channels) if at not in schema.categories]
    counters = [at for at in numbers if _only_counts([run[:, at] for run in runs], schema.names and schema.names[at])]
    values = np.concatenate([Aligner().with_rates(each.values, counters, each.times, clock) for each in stretches])
    machine_ends, jobs, sentinels = dict(zip(names, ends, strict=True)), [], set()
    machines, hours = (
        dict(zip(machine_ends, np.split(each, [*machine_ends.values()]), strict=False)) for each in (values, local)
    )
    silence = np.array([[*map(_longest_silence, rows.T)] for rows in (*machines.values(), values)])
    for (machine, rows), channel in product(machines.items(), numbers):
        if job := Job.learn(machine, channel, rows[:, channel], hours[machine]):
            jobs.append(job)
            job.hide(rows, hours[machine])
        sentinels |= {(channel, value) for value in _empty_wild_cells(rows[:, channel])}

    # The signals are followed by a column for each season.
    signals = Signals.learn(machines, schema.categories)
    rows, count = np.concatenate([*map(signals.of, machines.values(), machines)]), len(signals.channel_of)
    step = clock.step if clock and np.isfinite(local).any() else 0
    found = [*filter(None, (learn_season(column, rows[:, column], local, step) for column in range(count)))]
    seasons, rows = [season for season, _ in found], np.column_stack([rows, *(departures for _, departures in found)])
    channel_of = signals.channel_of[[*range(count), *(season.column for season in seasons)]]
    clock = clock and clock._replace(is_local=bool(seasons or jobs) and step < DAY / 2)

    # The steps of all runs are joined, with gaps that no window crosses. Nor is a job's gap bridged: a line across the
    # start of a shift would be a shape of its own.
    bridges = silence[-1, channel_of].clip(0, _LONGEST_BRIDGE).astype(np.int64)
    bridges[np.isin(channel_of, [job.channel for job in jobs])] = 0
    longest, parts, step_of_row, total = bridges.max(), [], [], 0
    for run, own in zip(np.split(rows, ends), times, strict=False):
        steps, of_row, *_ = Aligner().align(run, own, clock, longest)
        parts.append(np.pad(steps, [(0, longest + 1), (0, 0)], constant_values=np.nan))
        step_of_row.append(total + of_row)
        total += len(parts[-1])
    steps = np.concatenate(parts)
    bridging = [*zip(bridges, _BRIDGED_SHARE + 2 * np.isnan(steps).mean(axis=0), strict=True)]

    # In a slow log an incident closes after a quiet day, and a change is the baseline after 8 days or 64 rows.
    rules = native.module.default_series_rules()
    quiet_rows = round(np.clip(DAY / max(step, 1), 2, rules["block_steps"]))
    if quiet_rows < rules["block_steps"]:  # Even the shortest windows would hold a fault for days.
        rules |= {"block_steps": max(quiet_rows, SHORTEST_PATTERN), "short_reach": 2}
    is_daily = quiet_rows == 2

    # A fault spoils the predictions that it enters. With so few lags, that is over before its incident closes.
    series = TrainingSeries(
        steps, bridging, count, max(map(len, runs)), min(quiet_rows, SHORTEST_PATTERN), training.seed
    )
    related, learned = relations(steps[:, :count]), list[Any]()
    with progress("fitting", len(channel_of), training.verbose) as advance:
        for column, channel in enumerate(channel_of):
            learned += series.learn_views(column, channel, related.get(column, []))
            advance(1)
    chosen, held_out = zip(*learned, strict=True)
    views, paging = Views(chosen, bridging, schema.channels, rules), _DAILY_PAGING if is_daily else Paging(quiet_rows)
    scores = views.alarms.score(np.concatenate(held_out), 0, total, False, np.inf, views.new_memory())[0]
    scorer = SeriesScorer(counters, jobs, signals, seasons, clock, views, silence, paging, sorted(sentinels))
    return scorer, scores[np.concatenate(step_of_row)]


def _only_counts(runs: list[np.ndarray], name: Any) -> bool:
    """Whether the values are a running total: they rise, and fall only at a rare reset, by more than is left.

    A name that ends as Prometheus' counters do needs no rises.
    """
    known = [run[np.isfinite(run)] for run in runs]
    steps, after = np.concatenate([*map(np.diff, known)]), np.concatenate([run[1:] for run in known])
    rises = str(name).endswith("_total") or np.sum(steps > 0) > FEW * np.sum(steps < 0).clip(1)
    return rises and (np.abs(after) < -steps)[steps < 0].all()


def _empty_wild_cells(values: np.ndarray) -> np.ndarray:
    """A few values far from all others, such as −999 or 65535, would make everything else look small.

    It returns the sentinels: those that come so often that they will come again. A frequent value from 0 to 100 is no
    sentinel, but a machine that idles or is saturated.
    """
    found, counts = np.unique(known := values[np.isfinite(values)], return_counts=True)
    away = np.abs(found - np.median(known if len(known) else 0))
    furthest = np.sort(away[away > 0])[-OFTEN:]
    is_wild = away > furthest[:-1][furthest[1:] > _WILD * furthest[:-1]].min(initial=np.inf)
    is_sentinel = is_wild & (counts >= OFTEN) & (counts < len(known) / _WILD) & (found.clip(0, 100) != found)
    values[np.isin(values, found[is_sentinel | is_wild & (counts < OFTEN)])] = np.nan
    return found[is_sentinel]


def _calibration_scores(scores: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The training rows' scores with a margin, thinned evenly if they are very many.

    Rows between the alarms of an incident count towards the rate. They do not among the highest scores, where one
    burst, which may well be a fault, would otherwise use up the whole rate.
    """
    own, ranks = -np.sort(-scores), np.arange(len(scores)) + 1
    joined = np.interp(ranks / len(scores), _JOINED_SHARES, (0, 1)) * (-np.sort(-inside) - own)
    tail = min(own[len(own) // 100] - own[len(own) // 2], _LONGEST_TAIL)
    return (own + joined + _MARGIN * tail / ranks**_MARGIN_POWER)[:: -(-len(scores) // _MOST_CALIBRATION_SCORES)]


def _require_enough(runs: Any, by: list[str]) -> None:
    filled = [np.isfinite(run).any(axis=1).sum() for run in runs]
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


def _longest_silence(values: np.ndarray) -> float:
    """The most empty cells in a row that are no incident. A channel that training never filled cannot go missing."""
    gaps = [end - begin for begin, end in runs_of(np.isnan(values))]
    usual = np.quantile(gaps, 0.9, method="higher") if len(gaps) >= OFTEN else 0
    return np.inf if gaps == [len(values)] else max(SHORT_GAP, USUAL_GAPS * usual)
