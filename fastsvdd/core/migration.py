"""Rewrites the contents of an older model file as the present format has them. Scores stay the same."""

import math

import numpy as np

from fastsvdd.data.schema import CATEGORY, CLOCK, MACHINE, NUMBER, Field
from fastsvdd.runtime.files import State

_KERNEL_METHODS = ("KernelDensity", "KernelSVDD", "OneClassSVM")
_SERIES_RULES = {  # In format 2 they were constants of the native code.
    "block_steps": 64,
    "usual_range": 0.8,
    "warm_up_blocks": 2,
    "warm_up_uncertainty": 3,
    "clear_ratio": 1.5,
    "explained": 1.5,
    "short_reach": 16,
    "usual_ratio": 0.7,
    "closing_share": 0.9,
    "alarmed_steps": 8,
    "fading": 0.9,
}
_SURPRISE = 1000.0  # In format 1, of every unseen value and of every gap in a column that had none.


def migrated(state: State, version: int) -> State:
    for step in (_from_version_1, _from_version_2)[version - 1 :]:
        state = step(state)
    for former in ("log_format", "lowest_count") * (version < 5):  # Of a series. The later formats only added fields.
        state["scorer"].pop(former, None)
    return state


def _from_version_2(old: State) -> State:
    scaling = old["preparation"]["scaling"]
    for table in (scaling, scaling.get("values"), scaling.get("roughness")):
        if table and {"ranked", "mean"} <= table.keys():  # Scaled columns kept the order of the input.
            table["order"] = np.arange(len(table["mean"]))
    if old["preparation"]["schema"]["owner"] == "FastSVDD":
        old = {**old, "scorer": _with_samples(old["scorer"], old["parameters"]["half_life"])}
    if "log_format" in old["scorer"]:
        old["scorer"] |= {"counters": [], "jobs": [], "paging": [64, 0.01, 0.8, 0.7, 3.0, 4.0]}
        old["scorer"]["views"]["rules"] = _SERIES_RULES
    return {**old, "preparation": {**old["preparation"], "schema": _schema(old)}}


def _schema(old: State) -> State:
    """Format 2 kept how the command's file was written in its notes, and a log's times and machines in its scorer."""
    schema, layout = dict(old["preparation"]["schema"]), old["notes"].get("layout", {})
    names, categories = schema.pop("names"), dict(schema.pop("categories"))
    time, machine, zone = old["scorer"].get("log_format", (None,) * 3)
    roles, units = dict(layout.get("roles", {})), layout.get("units", {})
    used = names or [name for name, role in roles.items() if role in (NUMBER, CATEGORY)]
    if not used and (categories or (time, machine) != (None, None)):  # A frame whose columns had only positions.
        count = schema["row_shape"][0]
        used = [name for name in map(str, range(count + 2)) if name not in (time, machine)][:count]
        roles = dict.fromkeys(sorted({*used, time, machine} - {None, ""}, key=lambda name: (len(name), name)), "")
    features = {name: Field(name, NUMBER, units.get(name, "")) for name in used}
    features |= {used[at]: Field(used[at], CATEGORY, "", labels) for at, labels in categories.items()}
    others = {name: "excluded" if role in (NUMBER, CATEGORY) else role for name, role in roles.items()}
    others |= {name or "index": role for name, role in ((time, CLOCK), (machine, MACHINE)) if name is not None}
    order = [*roles, *(name for name in others if name not in roles)] if roles else [*used, *others]
    accepts = {**schema["accepts"], "logs": "log_format" in old["scorer"]}
    accepts["categories"] |= bool(layout)
    return {
        "levels": None,
        **schema,
        "accepts": accepts,
        "fields": [features.get(name) or Field(name, others[name]) for name in order],
        "has_header": layout.get("header", bool(names) or None),
        "separator": layout.get("separator"),
        "decimal": layout.get("decimal"),
        "date_spellings": (),
        "zone": zone,
    }


def _from_version_1(old: State) -> State:
    detector, parameters, fitted = old["detector"], old["parameters"], old["fitted"]
    is_kernel = detector in _KERNEL_METHODS
    accepts = {
        "gaps": parameters.get("missing") == "impute",
        "categories": detector != "OneClassSVM" and parameters.get("kernel") != "precomputed",
        "sparse": is_kernel,
        "sequences_and_images": not is_kernel,
    }
    spare_column = detector == "KernelSVDD" and parameters["kernel"] == "precomputed"
    preparation: State = {
        "schema": {**old["schema"], "owner": detector, "accepts": accepts, "spare_column": spare_column}
    }
    if is_kernel:
        parameters = {**parameters, "standardize": False}  # So that a new fit would be like the saved one.
        preparation |= {"encoding": None, "kind": "LinearScaling", "scaling": {"mean": None}, "shown": None}
        scorer = _kernel_scorer(detector, fitted)
    else:
        preparation |= _network_preparation(old)
        scorer = _fast_scorer(old) if detector == "FastSVDD" else _deep_scorer(old)
    return {
        "preparation": preparation,
        "scorer": scorer,
        "calibration": {"threshold": old["threshold"], "rate": old["false_alarm_rate"], "scores": old["calibration"]},
        "parameters": parameters,
        "modules": old["modules"],
        "digest": None,
        "notes": {},
    }


def _network_preparation(old: State) -> State:
    fitted, dimensions = old["fitted"], len(old["schema"]["row_shape"])
    if dimensions == 1:
        scaling = _table_scaling(fitted["scaling"], "", fitted.get("features", {}).get("copies"))
    else:
        parts = ("values", "roughness") if dimensions == 2 else ("values",)
        scaling = {name: _table_scaling(fitted["scaling"], f"{name}.") for name in parts}
        # A backbone took images as they were, unless it was a DeepSVDD's network.
        is_frozen = (
            fitted.get("vision_model")
            or old["modules"].get("backbone", "ConvolutionalNetwork") != "ConvolutionalNetwork"
        )
        scaling["contrast"] = old["parameters"]["standardize"] == "contrast" and not is_frozen
    return {
        "encoding": fitted["encoding"] and _encoding(**fitted["encoding"]),
        "kind": "TableScaling" if dimensions == 1 else "ChannelScaling",
        "scaling": scaling,
        "typical": fitted["typical"],
        "shown": True if old["modules"] else None,
    }


def _table_scaling(vectors: State, prefix: str, copies: np.ndarray | None = None) -> State:
    """Each of FastSVDD's logarithmic ``copies`` (column, origin, rate) is a curve with one knot."""
    column, origin, rate = np.empty((3, 0), np.float32) if copies is None else copies.T
    curves = np.array([np.zeros_like(rate), np.ones_like(rate), rate, rate, origin])
    arrays = {name.removeprefix(prefix): value for name, value in vectors.items() if name.startswith(prefix)}
    return {**arrays, "ranked": column.astype(np.int64), "curves": curves}


def _encoding(levels: np.ndarray, fill: np.ndarray, had_gaps: np.ndarray) -> State:
    numeric, categorical = np.flatnonzero(levels < 0), np.flatnonzero(levels >= 0)
    counts = levels[categorical].clip(0, 256)
    return {
        "numeric": numeric,
        "fill": fill[numeric],
        "indicated": categorical.repeat(counts),
        "codes": np.concatenate([[], *map(np.arange, counts)]),
        "gappy": np.flatnonzero(had_gaps),
        "categorical": categorical,
        "levels": counts,
        "surprises": np.concatenate([[], *([_SURPRISE] + [0] * count for count in counts)]),
        "gap_surprises": np.where(had_gaps, 0, _SURPRISE),
    }


def _deep_scorer(old: State) -> State:
    parameters, fitted = old["parameters"], old["fitted"]
    layers, is_table = parameters["layers"], np.ndim(fitted["typical"]) == 1
    if layers is None and is_table and not old["modules"]:
        layers = [len(fitted["network"][name]) for name in ("1.weight", "3.weight")]
    added = {"frozen_units": 0, "validation_curve": np.empty(0), "is_soft": parameters["objective"] == "soft-boundary"}
    return {**fitted, **added, "layers": layers}


def _fast_scorer(old: State) -> State:
    fitted, stream, scores = old["fitted"], old["fitted"]["stream"], old["calibration"]
    features = {name: value for name, value in fitted["features"].items() if name not in ("copies", "units.copies")}
    if fitted["encoding"] is not None and old["modules"]:  # The module stood second, behind one that hid indicators.
        features = {name.replace("backbone.1.", "backbone.", 1): value for name, value in features.items()}
    if vision_model := fitted["vision_model"]:
        weights = {name.removeprefix("backbone.model."): value for name, value in features.items()}
        fitted = {**fitted, "vision_model": {**vision_model, "weights": weights}}
    nothing = np.empty(0, np.int64)
    added = {
        "status": ~stream["learned"],
        "held": stream["rows"][:0],
        "held_positions": nothing,
        "disturbed": nothing,
        "is_grouped": False,
        "seed": fitted["seed"],
        "limit": math.inf if scores is None else scores.max(),  # Until the threshold is next set.
    }
    # Exact moments give the rows away unless those outnumber the features. A stream holds rows anyway.
    width = len(fitted["moments"]["mean"])
    reveals_rows = (
        math.prod(old["schema"]["row_shape"]) < width and stream["seen"] < 1.1 * width and not len(stream["rows"])
    )
    own = {"features": features, "units": old["parameters"]["width"], "reveals_rows": reveals_rows}
    return {**fitted, **own, "stream": stream | added}


def _with_samples(scorer: State, half_life: float | None) -> State:
    """A ``FastSVDD`` of format 2, whose stream had a status for each row of its sample: 0 if it was learned."""
    old = scorer["stream"]
    positions, held, seen = old["positions"], old["held_positions"], old["seen"]
    sample = {"rows": old["rows"], "positions": positions, "weights": 1.0 * (old["status"] == 0)}
    # A sample that does not reach back over the model's memory began after a fit.
    first = int(positions[0]) if len(positions) else seen
    stream = {
        "sample": sample,
        "held": {"rows": old["held"], "positions": held, "weights": np.ones(len(held))},
        "fit_rows": first if seen - first < 0.9 * min(seen, half_life or seen) else 0,
    }
    return {**scorer, "stream": old | stream, "far_limit": old["limit"]}


def _kernel_scorer(detector: str, fitted: State) -> State:
    function, mean = fitted["kernel"], fitted["mean"]
    is_centred = detector == "KernelSVDD" and function["kind"] == "linear" and not isinstance(fitted["rows"], dict)
    kernel = {
        **function,
        "origin": mean if function["kind"] == "rbf" or is_centred else np.zeros_like(mean),
        "float32_error": fitted["float32_error"],
        "constant_diagonal": fitted.get("diagonal"),
    }
    if detector == "KernelDensity":
        return {**fitted, "kernel": kernel, "log_volume": len(mean) / 2 * math.log(math.pi / function["gamma"])}
    own = {"is_sphere": detector == "KernelSVDD", "converged": not fitted["status"], "given_rows": None}
    return {"shape_fit": (), "sparse_input": False, **fitted, **own, "kernel": kernel}
