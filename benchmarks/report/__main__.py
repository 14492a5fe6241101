"""Redraws the figures of docs/performance.md from the studies that have run, and prints their tables.

Run ``python -m benchmarks.report``.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.support.comparison import format_seconds
from benchmarks.support.growth import crossing, exponent, series
from benchmarks.support.results import recorded

DOCS = Path(__file__).parents[2] / "docs"
FIELDS = {
    "fit": "fit (s)",
    "auc": "AUC",
    "scoring": "scoring 10,000 rows (s)",
    "memory": "peak memory (MB)",
    "size": "model (MB)",
}
COLOURS = {
    "DeepSVDD": "tab:blue",
    "DeepSVDD, 64-32": "tab:pink",
    "DeepSVDD, soft boundary": "tab:cyan",
    "DeepSVDD, default steps": "navy",
    "FastSVDD": "tab:green",
    "OneClassSVM": "tab:orange",
    "KernelSVDD": "tab:red",
    "KernelDensity": "tab:purple",
    "cvxpy": "black",
    "scikit-learn OneClassSVM": "tab:brown",
}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def methods_in(results: list[dict]) -> list[str]:
    return list(dict.fromkeys(result["method"] for result in results))


def line_style(name: str) -> dict:
    dashes = "--" if name.startswith(("cvxpy", "scikit", "PyOD")) else "-"
    return {"marker": "o", "markersize": 3, "linestyle": dashes, "color": COLOURS.get(name, "tab:gray"), "label": name}


def draw_lines(ax, results: list[dict], axis: str, field: str) -> None:
    for name in methods_in(results):
        sizes, values = series(results, name, axis, field)
        ax.plot(sizes, values.clip(0.1) if field == "memory" else values, **line_style(name))
    ax.set(xscale="log", xlabel=axis)
    ax.grid(alpha=0.25)


def saved(figure: Figure, name: str, caption: str) -> str:
    (DOCS / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS / "figures" / f"{name}.png", dpi=90)
    return f"![{caption}](figures/{name}.png)"


def growth(axis: str) -> list[str]:
    if not (results := recorded(axis)):
        return []
    figure = Figure(figsize=(12, 7), layout="constrained")
    for place, (field, label) in enumerate(FIELDS.items(), 1):
        ax = figure.add_subplot(2, 3, place)
        draw_lines(ax, results, axis, field)
        ax.set(yscale="linear" if field == "auc" else "log", ylabel=label)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    parts = [f"## Growth with {axis}", saved(figure, axis, f"Time, AUC, memory and size against {axis}")]
    return [*parts, ends_of_growth(results), crossings(results)] if axis == "rows" else parts


def ends_of_growth(results: list[dict]) -> str:
    rows = []
    for name in methods_in(results):
        last = [result for result in results if result["method"] == name][-1]
        power = exponent(*series(results, name, "rows", "fit"))
        times = map(format_seconds, (last["fit"], last["scoring"]))
        rows.append(
            [name, f"n^{power:.2f}", f"{last['rows']:,}", f"{last['auc']:.1f}", *times, f"{last['memory']:.0f} MB"]
        )
    return table(["Method", "Fit time's growth", "Most rows", "AUC there", "Fit", "Scoring 10,000", "Memory"], rows)


def crossings(results: list[dict]) -> str:
    solvers = [name for name in ("cvxpy", "scikit-learn OneClassSVM", "OneClassSVM") if name in methods_in(results)]
    rows = [
        [ours, *(crossing(results, ours, solver) for solver in solvers)] for ours in ("DeepSVDD, 64-32", "FastSVDD")
    ]
    return table(["Fits faster than", *solvers], rows)


def fit_time() -> list[str]:
    if not (results := recorded("fit_time")):
        return []
    tables, rows = list(dict.fromkeys(result["table"] for result in results)), []
    figure = Figure(figsize=(3.2 * len(tables), 3.8), layout="constrained")
    for ax, title in zip(figure.subplots(1, len(tables), squeeze=False).flat, tables, strict=True):
        own = [result for result in results if result["table"] == title]
        ends = []
        for name in methods_in(results):
            course = [result for result in own if result["method"] == name]
            ax.plot(*([result[field] for result in course] for field in ("fit", "auc")), **line_style(name))
            ends.append(f"{course[-1]['auc']:.1f} in {format_seconds(course[-1]['fit'])} on {course[-1]['rows']:,}")
        ax.set(xscale="log", xlabel="fit (s)", ylabel="AUC", title=title.partition("_")[2])
        low, high = ax.get_ylim()
        ax.set_ylim(min(low, high - 5), high + 0.2)  # A narrower axis would make a tie look like a gap.
        ax.grid(alpha=0.25)
        rows.append([ax.get_title(), *ends])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return [
        "## AUC against fit time",
        "Along a line the training rows grow from 1,000, fourfold at each point. The table has each line's last point.",
        saved(figure, "fit_time", "AUC against fit time on the largest tables"),
        table(["Table", *methods_in(results)], rows),
    ]


def dimensions() -> list[str]:
    studies = {
        "Ten columns of signal, and noise": recorded("noise"),
        "CIFAR-10 at 4 to 32 pixels": recorded("resolution"),
    }
    if not all(studies.values()):
        return []
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for ax, (title, results) in zip(figure.subplots(1, 2), studies.items(), strict=True):
        draw_lines(ax, results, "columns", "auc")
        ax.set(title=title, ylabel="AUC")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return ["## AUC against columns", saved(figure, "dimensions", "AUC against columns")]


def accuracy() -> list[str]:
    if not (results := recorded("accuracy")):
        return []
    figure, rows = Figure(figsize=(8, 4.2), layout="constrained"), []
    ax, tables = figure.subplots(), sorted({result["table"] for result in results})
    for name in methods_in(results):
        own = [result for result in results if result["method"] == name]
        auc, fit, scoring = (np.mean([result[field] for result in own]) for field in ("auc", "fit", "scoring"))
        rows.append([name, f"{auc:.1f}", format_seconds(fit), format_seconds(scoring)])
        ax.plot(fit + scoring, auc, "o", color=COLOURS.get(name, "tab:gray"))
        offset, side = ((-6, -3), "right") if "soft" in name else ((6, -3), "left")
        ax.annotate(name, (fit + scoring, auc), offset, textcoords="offset points", fontsize=9, ha=side)
    ax.set(xscale="log", xlabel="seconds to fit and score a table", ylabel=f"mean AUC on {len(tables)} tables")
    ax.set_xlim(right=3 * ax.get_xlim()[1])
    ax.grid(alpha=0.25)
    header = ["Method", "Mean AUC", "Mean fit", "Mean scoring"]
    return ["## Accuracy against time", saved(figure, "accuracy", "AUC against time"), table(header, rows)]


if __name__ == "__main__":
    print(*growth("rows"), *fit_time(), *accuracy(), *growth("columns"), *dimensions(), sep="\n\n")
