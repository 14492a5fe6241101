"""``fastsvdd info``."""

from argparse import Namespace

from fastsvdd import info, load
from fastsvdd.core.model import Model
from fastsvdd.data.sources import listed


def describe_threshold(model: Model) -> str:
    rate = model.calibration.rate
    source = "the method's own boundary" if rate is None else f"for {100 * rate:.3g}% false alarms"
    return f"Threshold: {model.calibration.threshold:.6g}, {source}"


def run(options: Namespace) -> None:
    if options.model is None:
        print(*(f"{name}: {value}" for name, value in info().items() if value is not None), sep="\n")
        return
    detector = load(options.model)
    schema, layout = detector.model_.schema, detector.model_.notes.get("layout")
    print(f"Detector: {' '.join(repr(detector).split())}")
    if schema.accepts.any_size:
        print("Images: of any size")
    elif len(schema.row_shape) == 3:
        print(f"Images: {'×'.join(map(str, schema.row_shape))}")
    else:
        print(f"Columns: {', '.join(schema.names) if schema.names else schema.channels}")
    if len(schema.row_shape) == 2:
        print(f"Window: {schema.row_shape[0]} rows")
    for column, values in schema.categories.items():
        print(f"Categories of {schema.describe(column)}: {listed(values, 256)}")
    if layout:
        marks = [f"{name} {layout[name]!r}" for name in ("separator", "decimal") if layout[name]]
        units = [f"{name} in {unit}" for name, unit in layout["units"].items()]
        print(f"Training file: {listed(['a header' if layout['header'] else 'no header', *marks, *units])}")
    print(describe_threshold(detector.model_))
