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
HEADLINES = (
    "Mean AUC on ADBench, FastSVDD",
    "Mean AUC on MacrOData, FastSVDD",
    "False alarms at 1%, FastSVDD",
    "find_outliers, mean AUC",
    "VUS-PR, 103 series",
    "SKAB: F1",
    "Fit 20,000 rows, score 200,000",
    "DefectDetector, mean image AUC",
    "DefectDetector.fit",
    "OneClassSVM.fit, 50,000×10 (donors)",
    "OneClassSVM.fit, 2,000×10",
    "DeepSVDD.fit, 20,000×10",
    "FastSVDD scoring, 2,000 rows",
)
COLUMNS = ["Work", "Ours", "Peer", "Theirs", "Ratio", "Target", "Note"]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def is_missed(line: dict) -> bool:
    return line["target"].endswith("MISSED")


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
            yield from (line for line in lines if line is best[line["work"], line["ours"]])


def section(title: str, lines: list[dict]) -> list[str]:
    return [f"## {title}", table(COLUMNS, [list(line.values()) for line in lines])] if lines else []


def sections() -> tuple[list[str], list[str]]:
    """The overview and the details. A line stands once, and the growth studies' own tables hold most of theirs."""
    groups = {benchmark: list(lines_of(benchmark)) for benchmark in TITLES}
    lines = [line for group in groups.values() for line in group]
    firsts = (next((line for line in lines if line["work"].startswith(start)), None) for start in HEADLINES)
    headlines = list(filter(None, firsts))
    missed = [line for line in lines if is_missed(line) and line not in headlines]
    details = []
    for benchmark, group in groups.items():
        if benchmark != "scaling":
            details += section(TITLES[benchmark], [line for line in group if line not in headlines + missed])
    return [*section("Headlines", headlines), *section("Other missed targets", missed)], details
