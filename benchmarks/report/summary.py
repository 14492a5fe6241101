"""The tables of docs/results.md that come from the benchmarks' lines. They keep the lines that a reader would use."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.results import recorded

# How the work of each line begins.
HEADLINES = (
    "Mean AUC on ADBench, FastSVDD",
    "Mean AUC on ADBench, DeepSVDD",
    "find_outliers, mean AUC",
    "VUS-PR, 103 series",
    "DefectDetector, mean image AUC",
    "OneClassSVM.fit, 20,000×10",
    "DeepSVDD.fit, 20,000×10",
    "FastSVDD scoring, 2,000 rows",
    "Fit 20,000 rows, score 200,000",
    "DefectDetector.fit",
)
# Lines that repeat another line or page, or that only serve tuning.
LEFT_OUT = (
    "Import, load and a first score, DeepSVDD",
    "Import, load and a first score, KernelSVDD",
    "The paper's recipe",
    "Pixel AUC, commutator",
    "Pixel AUC, magnetic_tile",
    "DefectDetector, the map",
    "watch.update, one row of 8 channels, frame",
    "The nearest of 4,096",
    "OneClassSVM.fit, 1,000×1,500 sparse binary, as an array",
    "fastsvdd --help",
)
# Each section's title, and the benchmark files that fill it.
SECTIONS = {
    "DeepSVDD": ("deep_accuracy", "deep_svdd"),
    "FastSVDD": ("fast_svdd",),
    "Images": ("images",),
    "Kernel methods": ("kernel_methods", "large_kernels"),
    "Outliers": ("outliers",),
    "Series": ("series",),
    "Defects": ("defects",),
    "Operators": ("operators", "nearest_distance"),
    "Deployment": ("deployment",),
    "Training on a GPU": ("gpu_training",),
}
# In these patterns, the group is the heading of a column.
BY_DETECTOR = {
    "Mean AUC on MacrOData": r"Mean AUC on MacrOData, (\w+)",
    "False alarms at 5%: median; 90th percentile": r"False alarms at 5%, (\w+):.*",
    "False alarms at 1%": r"False alarms at 1%, (\w+):.*",
    "`explain` ranks first a moved column; a broken pair": r"explain ranks first .*, (\w+)",
    "One row from an array (ratio to a peer)": r"(\w+), one row from an array",
    "One row from a frame": r"(\w+), one row from a frame",
    "A fit beside a second such job, over its time alone": r"(\w+)\.fit beside a second .*",
}
BY_SHAPE, BY_FILE = r"(\w+), fit and score, (.*)", r"fastsvdd (.*), a file of (.*)"
COLUMNS = ["Work", "Ours", "Peer", "Theirs", "Ratio", "Target", "Note"]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def self_contained(lines: list[dict]) -> Iterator[dict]:
    """The lines with "The same" spelled out, because they may be shown apart."""
    subject = ""
    for line in lines:
        if not line["work"].startswith("The same"):
            subject = line["work"].partition(":")[0]
        yield line | {"work": line["work"].replace("The same", subject)}


def lines_by_file() -> dict[str, list[dict]]:
    """Of several peers for one work, only the fastest is kept, and any whose target is missed."""
    files: dict[str, list[dict]] = {}
    for test, lines in (recorded("lines") or {}).items():
        lines = list(self_contained(lines))
        fastest_first = sorted(lines, key=lambda line: float(line["ratio"].rstrip("×").replace(",", "") or 0))
        best = {(line["work"], line["ours"]): line for line in reversed(fastest_first)}
        kept = [line for line in lines if line is best[line["work"], line["ours"]] or is_missed(line)]
        kept = [line for line in kept if not line["work"].startswith(LEFT_OUT)]
        files.setdefault(Path(test.split("::")[0]).stem.removeprefix("test_"), []).extend(kept)
    return files


def is_missed(line: dict) -> bool:
    return line["target"].endswith("MISSED")


def listed(title: str, lines: list[dict]) -> list[str]:
    return [f"## {title}", table(COLUMNS, [list(line.values()) for line in lines])] if lines else []


def crossed(corner: str, cells: dict[tuple[str, str], dict]) -> list[str]:
    """A table of the lines, each of which has a row's heading and a column's."""
    rows, columns = (list(dict.fromkeys(key[side] for key in cells)) for side in range(2))
    texts = {key: line["ours"] + f" ({line['ratio']})" * bool(line["ratio"]) for key, line in cells.items()}
    body = [[row, *(texts.get((row, column), "") for column in columns)] for row in rows]
    return [table([corner, *columns], body)] if cells else []


def sections() -> tuple[list[str], list[str]]:
    """The overview and the details. The growth studies have tables of their own, and show only their misses here."""
    files = lines_by_file()
    lines = [line for group in files.values() for line in group]

    def matching(pattern: str) -> list[tuple[re.Match, dict]]:
        return [(match, line) for line in lines if (match := re.fullmatch(pattern, line["work"]))]

    firsts = (next((line for line in lines if line["work"].startswith(start)), None) for start in HEADLINES)
    headlines = list(filter(None, firsts))
    missed = [line for line in lines if is_missed(line) and line not in headlines]
    detectors = {(row, match[1]): line for row, pattern in BY_DETECTOR.items() for match, line in matching(pattern)}
    shapes, commands = ({(match[2], match[1]): line for match, line in matching(own)} for own in (BY_SHAPE, BY_FILE))

    details = ["## The detectors for tables", *crossed("", detectors)] if detectors else []
    if shapes or commands:
        peers = (
            "A fit and the scores of up to 2,000 rows, with the ratio to a peer: PyOD for `DeepSVDD`, scikit-learn for "
            "the kernel methods, and otherwise an isolation forest, which does other work. A command is timed whole."
        )
        details += ["## Other shapes", peers, *crossed("Rows", shapes), *crossed("File", commands)]
    shown = [*headlines, *missed, *detectors.values()]
    for title, names in SECTIONS.items():
        details += listed(title, [line for name in names for line in files.get(name, []) if line not in shown])
    return [*listed("Headlines", headlines), *listed("Other missed targets", missed)], details
