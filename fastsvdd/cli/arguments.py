"""The commands, their options, and the line in which they speak to the user."""

import argparse
import re
import sys
from typing import NoReturn, TextIO

from fastsvdd import __version__

CONTROL_CODES = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"  # All but the tab and the line break.
METHODS = {
    "fast-svdd": "FastSVDD",
    "deep-svdd": "DeepSVDD",
    "kernel-svdd": "KernelSVDD",
    "one-class-svm": "OneClassSVM",
    "kernel-density": "KernelDensity",
    "defects": "DefectDetector",
    "series": "SeriesDetector",
}
_TABLES = (
    "CSV or TSV (also compressed, or - for standard input), JSON lines, Parquet, a workbook, .npy or .npz; "
    "several such files or a folder of them"
)
_DATA = f"{_TABLES}; or images or a folder of them"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _method(name: str) -> str:
    """A method may also be given by the name of its class."""
    return next((method for method, kind in METHODS.items() if kind == name), name)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastsvdd", description="Learn what normal data looks like, and flag the rows that differ.")
    parser.add_argument("--version", action="version", version=f"fastsvdd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"Example: fastsvdd {name} {example}",
        )

    outliers = command("outliers", "list the strangest rows of a table, with reasons", "trips.csv --top 20")
    fit = command("fit", "learn a model from normal data", "healthy.csv -o pump.svdd --false-alarm-rate 0.01")
    score = command("score", "write each row with its score and verdict", "pump.svdd week.csv -o scored.csv")
    calibrate = command(
        "calibrate", "set a model's threshold anew from normal data", "pump.svdd recent.csv -o pump.svdd"
    )
    incidents = command("incidents", "list when and where a series went wrong", "pump.svdd week.csv --plot week.png")
    export = command("export", "write a model as an ONNX graph", "pump.svdd -o pump.onnx")
    info = command("info", "describe this installation, or a model", "pump.svdd")

    info.add_argument("model", metavar="MODEL", nargs="?", help="a saved model")
    for each in (score, calibrate, incidents, export):
        each.add_argument("model", metavar="MODEL", help="a saved model")
    export.add_argument("-o", "--output", metavar="OUT", required=True, help="where to write the graph")
    export.add_argument("--dtype", help="of its input: float64 (the default), or float32 (the default for images)")
    for each in (outliers, fit, score, incidents):
        each.add_argument("data", metavar="DATA", nargs="+", help=_DATA if each in (fit, score) else _TABLES)
    calibrate.add_argument(
        "data", metavar="DATA", nargs="*", help=f"fresh normal rows, without which only the rate changes: {_DATA}"
    )
    for each, default in ((fit, "0.05, or auto for a series"), (calibrate, "the model's")):
        each.add_argument("-o", "--output", metavar="MODEL", required=True, help="where to save the model")
        each.add_argument(
            "--false-alarm-rate",
            type=lambda rate: rate if rate == "auto" else float(rate),
            metavar="RATE",
            help=f"the share of normal rows to flag, or auto for a pager (default: {default})",
        )
        each.add_argument("--label", metavar="COLUMN", help="a column that marks known anomalies, which are left out")

    fit.add_argument("--use-anomalies", action="store_true", help="also learn from the rows that --label marks")
    fit.add_argument("--method", type=_method, choices=METHODS, default="fast-svdd", help="default: fast-svdd")
    fit.add_argument(
        "--by", action="append", metavar="COLUMN", help="with --method series: a column that tells machines apart"
    )
    fit.add_argument(
        "--time",
        action="append",
        metavar="COLUMN",
        help="with --method series: the column of times (default: detected)",
    )
    fit.add_argument("--channel", metavar="COLUMN", help="with --method series: a long table's column of metrics")
    fit.add_argument("--window", type=int, metavar="N", help="treat the rows as a series, and judge N at a time")
    for name, meaning in (
        ("columns", "use only these"),
        ("exclude", "do not use these"),
        ("categorical", "treat these as categories"),
    ):
        for each in (fit, outliers):
            each.add_argument(f"--{name}", nargs="+", action="extend", default=[], metavar="NAME", help=meaning)
    fit.add_argument(
        "--group",
        metavar="COLUMN",
        help="rows with one value here, or of one `file`, are left out together in calibration",
    )
    fit.add_argument("--nu", type=float, help="the share of the training rows that may be anomalies")
    fit.add_argument("--backbone", metavar="NAME", help="for images: a Hugging Face vision model's name or folder")
    fit.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any parameter of the detector, such as epochs=20",
    )
    for each in (fit, outliers):
        each.add_argument("--seed", type=int, default=0, help="default: 0")

    outliers.add_argument("--top", type=int, metavar="N", help="list so many rows (default: those that are flagged)")
    outliers.add_argument(
        "-o", "--output", metavar="OUT", help="write the whole rows, as for score; - is standard output"
    )
    outliers.add_argument(
        "--false-alarm-rate",
        type=float,
        metavar="RATE",
        help="the share of the rows to flag beside those that lie clearly apart (default: 0.01)",
    )

    for each in (score, incidents):
        each.add_argument(
            "-o",
            "--output",
            metavar="OUT",
            help="a .csv, .csv.gz, .tsv or .parquet file (default: CSV on standard output)",
        )
    incidents.add_argument(
        "--plot", metavar="PICTURE", help="also draw the channels to blame, in a .png, .svg or .pdf file"
    )
    score.add_argument("--plot", metavar="PICTURE", help="also draw the scores, in a .png, .svg or .pdf file")
    score.add_argument("--maps", metavar="FOLDER", help="also draw each flagged photograph with its heat map and boxes")
    score.add_argument("--label", metavar="COLUMN", help="a column that marks known anomalies, for the AUC")

    for each in (fit, score, calibrate):
        each.add_argument("--device", help="cpu (the default) or cuda")
    for each in (outliers, fit, score, calibrate, incidents):
        reading = each.add_argument_group("reading DATA")
        reading.add_argument("--encoding", default="utf-8-sig", help="of a text file (default: UTF-8)")
        reading.add_argument("--separator", help="between cells (default: detected)")
        reading.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=". or , (default: detected)")
        reading.add_argument(
            "--header",
            action=argparse.BooleanOptionalAction,
            help="whether a row names the columns (default: detected)",
        )
        reading.add_argument("--sheet", help="of an Excel file (default: the first visible one)")
    return parser


def plain(text: str) -> str:
    """The text on one line. A name or a cell may hold codes that a terminal would obey."""
    return " ".join(re.sub(CONTROL_CODES, " ", text).split())


def say(*lines: str, file: TextIO | None = None) -> None:
    """By default on standard error, where the lines stay out of a pipe."""
    print(*map(plain, lines), sep="\n", file=file or sys.stderr)
