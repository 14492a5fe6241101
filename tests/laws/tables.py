"""Generates tables of mixed roles, and writes them in many formats and spellings."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import strategies as st

# Each kind of column, from a generator, the rows' positions, and a number that follows their cluster.
MEASURED = {
    "pressure": lambda rng, at, level: (60 + 2 * level).round(2),
    "fine": lambda rng, at, level: (60 + 2 * level).round(3),
    "balance": lambda rng, at, level: (2000 * level).round(2),
    "amount": lambda rng, at, level: (5000 + 300 * level).round(),
    "cost": lambda rng, at, level: np.exp(4 + level / 3).round(2),
}
OTHERS = {
    "items": lambda rng, at, level: rng.poisson(2, len(at)),
    "constant": lambda rng, at, level: np.full(len(at), 7),
    "open": lambda rng, at, level: rng.random(len(at)) < 0.7,
    "state": lambda rng, at, level: rng.choice(["idle", "load", "arrêt", "+ve"], len(at), p=[0.5, 0.3, 0.1, 0.1]),
    "id": lambda rng, at, level: 1000 + at,
    "odometer": lambda rng, at, level: 50 * at + rng.integers(9, size=len(at)),
    "note": lambda rng, at, level: [f'checked, "part" {7919 * row % 100_003}' for row in at],
    "time": lambda rng, at, level: pd.Timestamp("2025-01-01") + pd.to_timedelta(at, "h"),
}
LEFT_OUT = ("id", "odometer", "note", "time")


@dataclass(frozen=True)
class Plant:
    """A source of rows. Its first column is a measurement without gaps."""

    seed: int
    names: tuple[str, ...]
    clusters: int
    gaps: float  # The share of empty cells in the other measurements.
    wild: bool  # Whether one training value is far out.

    def rows(self, count, first=0):
        """Later rows follow from ``first`` on. The index holds each row's cluster."""
        rng, at = np.random.default_rng([self.seed, first]), first + np.arange(count)
        centres = np.random.default_rng(self.seed).normal(0, 3, (len(self.names), self.clusters)) * (self.clusters > 1)
        cluster, columns = rng.integers(self.clusters, size=count), {}
        for name, centre in zip(self.names, centres, strict=True):
            values = (MEASURED | OTHERS)[name.rstrip("0123456789")](rng, at, centre[cluster] + rng.normal(size=count))
            if columns and is_measured(name):
                values[rng.random(count) < self.gaps] = np.nan
            columns[name] = values
        if self.wild and not first:
            columns[self.names[1]][count // 2] = 9_999_999
        return pd.DataFrame(columns, index=cluster)

    def unordered(self):
        """Without the columns that follow the rows' order."""
        return replace(self, names=tuple(name for name in self.names if name not in LEFT_OUT))

    def tables(self, count=200):
        """Training rows, and later ones with one fault."""
        later = self.rows(40, count).reset_index(drop=True)
        train = self.rows(count).reset_index(drop=True)
        later.iloc[FAULT, 0] = round(train.iloc[:, 0].max() + 20 * np.ptp(train.iloc[:, 0]))
        return train, later


FAULT = 30


def is_measured(name):
    return name.rstrip("0123456789") in MEASURED


@st.composite
def plants(draw, is_log=False, measured=(2, 4), clusters=(1, 4)):
    kinds = draw(st.lists(st.sampled_from(list(MEASURED)), min_size=measured[0], max_size=measured[1]))
    others = [name for name in OTHERS if draw(st.booleans()) == (name in LEFT_OUT[::2]) or (is_log and name == "time")]
    return Plant(
        draw(st.integers(0, 2**32)),
        (*(f"{kind}{at}" for at, kind in enumerate(kinds)), *others),
        1 if is_log else draw(st.integers(*clusters)),
        draw(st.sampled_from([0.05, 0])),
        draw(st.booleans()),
    )


def cuts(count):
    """Slices that together hold so many rows."""
    inner = st.lists(st.integers(1, count - 1), min_size=1, max_size=4, unique=True).map(sorted)
    return inner.map(lambda edges: list(map(slice, [0, *edges], [*edges, count])))


def _records(frame):
    return frame.astype({"time": str} if "time" in frame else {}).to_dict("records")


FILES = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: path.write_text("".join(f"{json.dumps(row)}\n" for row in _records(frame))),
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", na_rep="NA", lineterminator="\r\n"),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False, quoting=1),
    "json": lambda frame, path: frame.to_json(path, orient="records", date_format="iso"),
}
OBJECTS = {
    "dicts": lambda frame: frame.to_dict("records"),
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "columns": lambda frame: frame.to_dict("list"),
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: frame.astype(object),
    "text": lambda frame: frame.astype(str),
}
TIMES = ["%m/%d/%Y %H:%M", "%d/%m/%Y %H:%M:%S", "%d.%m.%y %H:%M", "%Y-%m-%dT%H:%M:%S", "%b %d, %Y %I:%M %p"]


@dataclass(frozen=True)
class Spelling:
    """How one program writes its numbers and times."""

    marks: str  # Between thousands, if anything, and before decimals.
    separator: str
    positive: str
    negative: str
    unit: str
    times: str

    def number(self, value):
        digits = f"{abs(value):,}".removesuffix(".0").translate({ord(","): self.marks[:-1], ord("."): self.marks[-1]})
        return (self.negative if value < 0 else self.positive).format(self.unit.format(digits))

    def write(self, frame, path):
        spelled = {name: frame[name].map(self.number, "ignore") for name in filter(is_measured, frame)}
        frame.assign(**spelled).to_csv(path, index=False, sep=self.separator, date_format=self.times)
        return path


spellings = st.builds(
    Spelling,
    st.sampled_from(["\u00a0,", ".", ",", ",.", ".,", " ,", "\u202f.", "'."]),
    st.sampled_from(";,\t|"),
    st.sampled_from(["{}", "+{}", " {} "]),
    st.sampled_from(["-{}", "−{}", "({})"]),
    st.sampled_from(["{} kg", "{}", "{}%", "${}", "{}\u00a0€"]),
    st.sampled_from(TIMES),
)
