"""The training loop: it runs a trainer through a schedule, and pauses for whoever judges the weights."""

import copy
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from torch import nn

from fastsvdd.methods.deep.schedule import Schedule, Steps


class Trainer(Protocol):
    steps_at_once: int

    def run(self, steps: Steps, advance: Callable[[int], object]) -> np.ndarray: ...


class Verdict(Enum):
    GO_ON = auto()
    KEEP = auto()  # Training is to end with these weights, unless later ones are kept.
    FALL_BACK_HERE = auto()  # The same, but only if training is stopped and none were kept.
    STOP = auto()


class Judge:
    """Looks at the network between steps. Every rank must come to the same verdict."""

    first_look: int

    def next_look(self, step: int) -> int:
        raise NotImplementedError

    def look(self, step: int) -> Verdict:
        raise NotImplementedError


def run(
    trainer: Trainer, schedule: Schedule, advance: Callable[[int], object], network: nn.Module, judges: Sequence[Judge]
) -> np.ndarray:
    """Trains, leaves the network with the weights that the judges chose, and returns each step's loss."""
    losses, is_stopped = [np.empty(0, np.float32)], False
    looks = {judge: judge.first_look for judge in judges}
    saved: dict[Verdict, dict[str, Any]] = {}
    while True:
        step, is_last = schedule.taken, schedule.taken == schedule.total_steps
        for judge in [judge for judge in judges if looks[judge] == step or (is_last and step)]:
            verdict, looks[judge] = judge.look(step), judge.next_look(step)
            is_stopped |= verdict is Verdict.STOP
            if verdict in (Verdict.KEEP, Verdict.FALL_BACK_HERE):
                saved[verdict] = copy.deepcopy(network.state_dict())
        if is_last or is_stopped:
            break
        steps = schedule.take(min([trainer.steps_at_once, *(look - step for look in looks.values())]))
        losses.append(trainer.run(steps, advance))
        require_finite(losses[-1][-1])
        schedule.reconsider(losses)
    if Verdict.KEEP in saved or is_stopped:
        network.load_state_dict(saved.get(Verdict.KEEP) or saved[Verdict.FALL_BACK_HERE])
    return np.concatenate(losses)


def require_finite(loss: Any) -> None:
    if not np.isfinite(loss):
        raise ValueError(
            "Training diverged: the network's outputs are not finite. Lower learning_rate, or standardise the data."
        )
