"""A whole model as a torch module, and that module as an ONNX graph."""

import json
import logging
import os
import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import as_float_tensor
from fastsvdd.data.schema import GAP_WORDS
from fastsvdd.nn.layers import Frozen
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require
from fastsvdd.runtime.torch_settings import full_precision, overriding

_LARGEST_BYTES = (1 << 31) - (1 << 20)  # Of a protocol buffer.


class AnomalyScore(nn.Module):
    """A fitted detector: a batch of rows in, and their float64 scores out.

    A graph cannot raise an error, so a row that Python would refuse scores NaN and is an anomaly. ``metadata`` says how
    to code a table.
    """

    def __init__(self, preparation: Preparation, scorer: Scorer, threshold: float) -> None:
        super().__init__()
        self.scorer, self.preparation = Frozen(scorer.module()), Frozen(preparation.module())
        self.threshold = nn.Buffer(torch.tensor(threshold, dtype=torch.float64))
        schema = preparation.schema
        self.row_shape, self.allows_gaps, self.levels = schema.row_shape, schema.accepts.gaps, schema.levels
        self.metadata = {
            "columns": schema.names,
            "categories": {schema.names[at] if schema.names else at: [*each] for at, each in schema.categories.items()},
            "gap_words": sorted(GAP_WORDS) if self.allows_gaps else [],
        }

    def forward(self, X: Tensor) -> Tensor:
        if X.shape[1:] != self.row_shape:
            raise ValueError(f"The detector takes rows of shape {self.row_shape}, but X has shape {tuple(X.shape)}.")
        X, kind = as_float_tensor(X), X.device.type
        is_valid = ~X.isinf() if self.allows_gaps else X.isfinite()
        X = X.where(is_valid, 0)  # So no NaN reaches a network, or the gradient of the caller's weights.
        with torch.autocast(kind, enabled=False) if torch.compiler.is_compiling() else full_precision(kind):
            scores = self.scorer(*self.preparation(X if self.levels is None else self.levels.applied(X)))
        return scores.double().where(is_valid.flatten(1).all(1), torch.nan)

    def is_anomaly(self, X: Tensor) -> Tensor:
        """Whether each row's score is above ``threshold``, or NaN."""
        return self.flags(self(X))

    def flags(self, scores: Tensor) -> Tensor:
        """``is_anomaly`` of the rows that have these scores."""
        return (scores > self.threshold) | scores.isnan()

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """``to``, ``half`` and the like move the buffers, but round none: the threshold holds only for these digits."""
        return super()._apply(lambda old: new if (new := fn(old)).dtype == old.dtype else old.to(new.device), recurse)


def write_onnx(path: str | os.PathLike[str], graph: AnomalyScore, dtype: Any) -> None:
    require("onnxscript")
    dtype = dtype or ("float32" if len(graph.row_shape) == 3 else "float64")
    if dtype not in ("float32", "float64"):
        raise ValueError(f"dtype must be 'float32' or 'float64', but is {dtype!r}.")
    if sum(value.nbytes for value in graph.state_dict().values()) > _LARGEST_BYTES:
        raise ValueError("The model is larger than the 2 GB that an ONNX file holds.")
    graph.register_forward_hook(lambda _, X, scores: (scores, graph.flags(scores)))
    example = torch.zeros(3, *graph.row_shape, dtype=getattr(torch, dtype))
    try:
        # torch warns about its own insides, and logs each operator of torchvision that it does not find.
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            overriding(logging.getLogger("torch.onnx._internal.exporter._registration"), "disabled", True),
        ):
            program: Any = torch.onnx.export(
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
    about = graph.metadata | {"threshold": graph.threshold.item()}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in about.items()})
    proto = program.model_proto
    if not proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise ValueError("The model's network fixes the number of rows, so it cannot be exported for any batch size.")
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    with replacing(path) as file:
        file.write(proto.SerializeToString())
