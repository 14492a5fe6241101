"""What a fitted ``FastSVDD`` has learned."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.core.scorer import Sphere
from fastsvdd.data.preparation import Preparation
from fastsvdd.methods.backbones.pretrained import VisionModel
from fastsvdd.methods.fast import features
from fastsvdd.methods.fast.backbones import Embedding
from fastsvdd.methods.fast.moments import Moments, Whitening
from fastsvdd.methods.fast.stream import Stream
from fastsvdd.runtime.array_ops import DenseScorer
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.torch_settings import with_weights


@dataclass(frozen=True, eq=False)
class FastSphere(Sphere):
    """φ is ``whitening`` × (the ``features`` − their mean), so the centre is the origin.

    The ``moments`` and the ``stream`` are what ``partial_fit`` goes on from.
    """

    features: features.Features
    moments: Moments
    whitening: Tensor
    stream: Stream

    def mapping(self) -> nn.Module:
        return nn.Sequential(self.features, Whitening(self.moments.mean, self.whitening))

    def pack(self) -> DenseScorer | None:
        if not isinstance(self.features, features.TableFeatures):
            return None
        return self.features.pack(self.moments.mean.float(), self.whitening, self.gain)

    @cached_property
    def rounding_length(self) -> float:
        size = (self.moments.mean.square() + self.moments.scatter.diagonal() / self.moments.weight).mean()
        return 0.1 * float(torch.linalg.matrix_norm(self.whitening)) * float(size) ** 0.5

    def rows_per_chunk(self, width: int, on_gpu: bool = False) -> int:
        return min(super().rows_per_chunk(width, on_gpu), self.features.rows_at_once(width) * (8 if on_gpu else 1))

    def state(self) -> State:
        backbone = getattr(self.features, "backbone", None)
        vision_model = backbone.state() if isinstance(backbone, VisionModel) else None
        return {
            **super().state(),
            "features": None if vision_model else dict(self.features.state_dict()),
            "units": self.features.units_asked,
            "vision_model": vision_model,
            "moments": self.moments.state(),
        }

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> "FastSphere":
        center = require_array(state, "center", (None,))
        width = len(center) - 1
        hidden: features.Features
        if "backbone" in modules or state["vision_model"] is not None:
            own = modules.get("backbone")
            hidden = Embedding(VisionModel.restore(state["vision_model"])) if own is None else Embedding.of_module(own)
            hidden.width = width
        else:
            with torch.device("meta"):  # No memory is taken for sizes that the weights then fail to match.
                hidden = features.built_in(preparation.row_shape, state["units"])
            if hidden.width != width:
                raise ValueError(f"its centre has {width} coordinates for {hidden.width} features")
        return cls(
            np.zeros_like(center),
            float(state["gain"]),
            hidden if state["vision_model"] else with_weights(hidden, state["features"]),
            Moments.restore(state["moments"], width),
            torch.from_numpy(require_array(state, "whitening", (width, width), np.float32)),
            Stream.restore(state["stream"], preparation.schema.row_shape),
        )
