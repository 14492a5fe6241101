"""The tables of docs/results.md that come from the benchmarks' lines: headlines, missed targets and the rest."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import recorded

TITLES = {
    "accuracy": "Real tables",
    "outliers": "Outliers",
    "series": "Series",
    "defects": "Defects",
    "deep_accuracy": "DeepSVDD on real data",
    "images": "Images",
    "deep_svdd": "DeepSVDD's speed",
    "fast_svdd": "FastSVDD's speed",
    "kernel_methods": "Kernel methods",
    "large_kernels": "Kernel methods on large tables",
    "operators": "Operators",
    "nearest_distance": "The nearest centre",
    "deployment": "Deployment",
    "scaling": "Scaling",
    "unusual_shapes": "Unusual shapes",
    "gpu_training": "Training on a GPU",
}
# How the work of each headline begins.
HEADLINES = ()
COLUMNS = ["Work", "Ours", "Peer", "Theirs", "Ratio", "Target", "Note"]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def is_missed(line: dict) -> bool:
    return line["target"].endswith("MISSED")


def is_headline(line: dict) -> bool:
    return line["work"].startswith(HEADLINES)


def self_contained(lines: list[dict]) -> Iterator[dict]:
    """The lines with "The same" spelled out, because they may be shown apart."""
    subject = ""
    for line in lines:
        if not line["work"].startswith("The same"):
            subject = line["work"].partition(":")[0]
        yield line | {"work": line["work"].replace("The same", subject)}


def lines_of(benchmark: str) -> Iterator[dict]:
    """The lines of one file of benchmarks. Of several peers for one work, only the fastest is kept."""
    for test, lines in (recorded("lines") or {}).items():
        if Path(test.split("::")[0]).stem == f"test_{benchmark}":
            lines = list(self_contained(lines))
            fastest_first = sorted(lines, key=lambda line: float(line["ratio"].rstrip("×").replace(",", "") or 0))
            best = {(line["work"], line["ours"]): line for line in reversed(fastest_first)}
            yield from (line for line in lines if line is best[line["work"], line["ours"]] or is_missed(line))


def section(title: str, lines: list[dict]) -> list[str]:
    return [f"## {title}", table(COLUMNS, [list(line.values()) for line in lines])] if lines else []


def overview() -> list[str]:
    lines = [line for benchmark in TITLES for line in lines_of(benchmark)]
    headlines = [next((line for line in lines if line["work"].startswith(start)), None) for start in HEADLINES]
    missed = [line for line in lines if is_missed(line) and line not in headlines]
    return [*section("Headlines", list(filter(None, headlines))), *section("Other missed targets", missed)]


def details() -> list[str]:
    """What the overview has not shown. The growth studies' tables already hold their lines."""
    parts = []
    for benchmark, title in TITLES.items():
        rest = [line for line in lines_of(benchmark) if not is_missed(line) and not is_headline(line)]
        parts += section(title, rest * (benchmark != "scaling"))
    return parts
