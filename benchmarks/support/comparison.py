"""Times our code and its peers in one run, by one method."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import Any

Work = Callable[[], Any]


@dataclass
class Line:
    work: str
    ours: str
    peer: str
    theirs: str
    ratio: str
    target: str
    note: str


def timed(work: Work) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def python(*arguments: Any, **options: Any) -> Work:
    """The work of a new Python process with these arguments."""
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True, text=True, **options)


def median_seconds(works: dict[str, Work], budget: float = 0.6) -> dict[str, float]:
    """Each work's median time. They take turns, so that a change in the machine's speed touches all alike.

    The first call warms up and is not counted, unless it alone takes longer than three times the budget.
    """
    turns = 5
    samples: dict[str, list[float]] = {name: [] for name in works}
    first = {name: timed(work)[0] for name, work in works.items()}
    for _ in range(turns):
        for name, work in works.items():
            if first[name] <= 3 * budget:
                end = time.perf_counter() + budget / turns
                while time.perf_counter() < end:
                    samples[name].append(timed(work)[0])
    return {name: statistics.median(samples[name] or [first[name]]) for name in works}


def format_seconds(seconds: float) -> str:
    units = (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9))
    unit, scale = next((unit, scale) for unit, scale in units if seconds * scale >= 1)
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999 else f"{seconds * scale:.0f} {unit}"


def format_table(lines: list[Line]) -> str:
    rows = [("Work", "Ours", "Peer", "Theirs", "Ratio", "Target", ""), *map(astuple, lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Comparison:
    """The `compare` fixture. A missed target is shown in the table, and fails nothing."""

    def __init__(self, benchmark: Any, lines: list[Line]) -> None:
        self._benchmark = benchmark
        self._lines = lines

    def once(self, work: Work) -> Any:
        """Runs a whole study under pytest-benchmark and returns its result. A benchmark calls this or `speed` once."""
        return self._benchmark.pedantic(work, rounds=1, iterations=1)

    def speed(
        self,
        work: str,
        ours: Work,
        peers: dict[str, Work],
        target: float | dict[str, float] | None,
        note: Callable[[], str] = str,
    ) -> None:
        """Times `ours` beside `peers`. A target is the least ratio to every peer, or to each that it names."""
        ours()  # Imports and other first-call costs.
        seconds = median_seconds({"ours": ours, **peers})
        self._benchmark.pedantic(ours, rounds=max(1, min(1000, int(0.2 / seconds["ours"]))), iterations=1)
        for peer in peers:
            least = target.get(peer) if isinstance(target, dict) else target
            self.times(work, seconds["ours"], peer, seconds[peer], least, note())

    def times(self, work: str, ours: float, peer: str, theirs: float, target: float | None, note: str = "") -> None:
        """Adds a line for two times in seconds."""
        ratio = theirs / ours
        goal = "" if target is None else _verdict(f"{target:.3g}×", ratio >= target)
        shown = f"{ratio:.3g}×" if ratio < 999 else f"{ratio:,.0f}×"
        self._add(Line(work, format_seconds(ours), peer, format_seconds(theirs), shown, goal, note))

    def figure(
        self, work: str, ours: str, target: str = "", met: bool = True, peer: str = "", theirs: str = "", note: str = ""
    ) -> None:
        """Adds a line for a figure that is not a time, such as an AUC."""
        self._add(Line(work, ours, peer, theirs, "", target and _verdict(target, met), note))

    def _add(self, line: Line) -> None:
        self._lines.append(line)
        self._benchmark.extra_info.setdefault("lines", []).append(asdict(line))


def _verdict(target: str, met: bool) -> str:
    return f"{target} {'met' if met else 'MISSED'}"
