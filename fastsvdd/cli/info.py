"""``fastsvdd info``."""

from argparse import Namespace

from fastsvdd import info, load
from fastsvdd.detector import Detector


def describe_threshold(model: Detector) -> str:
    rate = model.false_alarm_rate_
    source = "the method's own boundary" if rate is None else f"for {100 * rate:.3g}% false alarms"
    return f"Threshold: {model.threshold_:.6g}, {source}"


def run(options: Namespace) -> None:
    if options.model is None:
        print(*(f"{name}: {value}" for name, value in info().items() if value is not None), sep="\n")
        return
    model = load(options.model)
    schema = model.model_.schema
    print(f"Detector: {' '.join(repr(model).split())}")
    if len(schema.row_shape) == 3:
        print(f"Images: {'×'.join(map(str, schema.row_shape))}")
    else:
        print(f"Columns: {', '.join(schema.names) if schema.names else schema.channels}")
    if len(schema.row_shape) == 2:
        print(f"Window: {schema.row_shape[0]} rows")
    for column, values in schema.categories.items():
        print(f"Categories of {schema.describe(column)}: {', '.join(values)}")
    print(describe_threshold(model))
