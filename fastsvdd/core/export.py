"""A whole model as an ONNX graph."""

import json
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.schema import Schema
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require
from fastsvdd.runtime.values import cpu_by_default

_LARGEST_BYTES = (1 << 31) - (1 << 20)  # Of a protocol buffer.


class Exported(nn.Module):
    """A graph cannot raise an error, so a row that Python would refuse scores NaN and is an anomaly."""

    threshold: Tensor

    def __init__(self, preparation: Preparation, scorer: Scorer, threshold: float) -> None:
        super().__init__()
        self.preparation, self.scorer = preparation.module(), scorer.module()
        self.allows_gaps, self.levels = preparation.schema.accepts.gaps, preparation.schema.levels
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))

    def forward(self, X: Tensor) -> tuple[Tensor, Tensor]:
        values = X.flatten(1)
        values = torch.where(values.isnan(), torch.zeros_like(values), values) if self.allows_gaps else values
        X = X if self.levels is None else self.levels.applied(X)
        scores = self.scorer(*self.preparation(X)) + (values - values).sum(1)  # 0 for finite values, and otherwise NaN.
        return scores, (scores > self.threshold) | scores.isnan()


def write_onnx(
    path: str | os.PathLike[str], preparation: Preparation, scorer: Scorer, threshold: float, dtype: Any
) -> None:
    with cpu_by_default():
        _write(path, Exported(preparation, scorer, threshold), preparation.schema, dtype)


def _write(path: str | os.PathLike[str], graph: Exported, schema: Schema, dtype: Any) -> None:
    require("onnxscript")
    dtype = dtype or ("float32" if len(schema.row_shape) == 3 else "float64")
    if dtype not in ("float32", "float64"):
        raise ValueError(f"dtype must be 'float32' or 'float64', but is {dtype!r}.")
    if sum(value.nbytes for value in graph.state_dict().values()) > _LARGEST_BYTES:
        raise ValueError("The model is larger than the 2 GB that an ONNX file holds.")
    example = torch.zeros(3, *schema.row_shape, dtype=getattr(torch, dtype))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About torch's own insides.
            program = torch.onnx.export(
                graph.eval(),
                (example,),
                input_names=["X"],
                output_names=["anomaly_score", "is_anomaly"],
                dynamic_shapes=({0: "rows"},),
                optimize=False,  # The optimiser treats constants within 1e-8 of 0 or 1 as exactly that.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ValueError(f"torch cannot export the model's network to ONNX: {cause}") from error
    assert program is not None
    categories = {schema.names[at] if schema.names else at: values for at, values in schema.categories.items()}
    about = {"threshold": graph.threshold.item(), "columns": schema.names, "categories": categories}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in about.items()})
    proto = program.model_proto
    if not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise ValueError("The model's network fixes the number of rows, so it cannot be exported for any batch size.")
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    with replacing(path) as file:
        file.write(proto.SerializeToString())
