"""What the algorithms share: the optimiser, and settings that follow a schedule or a live edit."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from ...common.keys import Values
from ...common.weights import load_weights, weights_of
from ..compiled.loss_step import LossStep

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_LARGE = 1_000_000  # parameters, from which the arithmetic outweighs the Python that a record saves
_FRACTIONS = {"gamma", "lmbda", "tau", "clip_epsilon", "final_epsilon", "exploration_fraction"}


def check_setting(name: str, value: Any) -> float:
    high = 1 if name in _FRACTIONS else math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= high or math.isinf(value):
        raise ValueError(f"{name} must be a number {'from 0 to 1' if high == 1 else 'of at least 0'}, not {value!r}")
    return float(value)


def part_of(policy: Any, name: str, algorithm: str, factory: str) -> Any:
    if not hasattr(policy, name):
        raise ValueError(f"{algorithm} needs a policy with `.{name}`, such as {factory} builds")
    return getattr(policy, name)


def build_loss(loss: Callable[..., Any], *networks: Any, **defaults: Any) -> Any:
    """Pass those of our defaults that the loss takes, and that a partial has not set."""
    parameters = inspect.signature(loss).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = getattr(loss, "keywords", {})
    return loss(*networks, **{k: v for k, v in defaults.items() if k not in given and (takes_any or k in parameters)})


@contextlib.contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Adam's moments for a unit that gets no gradient decay into them, and a processor is many times slower there."""
    before = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


class Algorithm(ABC):
    """`settings` holds the numbers that can change during a run."""

    def __init__(
        self,
        loss: torch.nn.Module,
        settings: Mapping[str, Any],
        schedules: Mapping[str, str] | None,
        max_grad_norm: float | None,
        compile: bool | str,
        eps: float = 1e-8,
        step: Callable[..., LossStep] = LossStep,
    ) -> None:
        self.settings = {name: check_setting(name, value) for name, value in settings.items()}
        self._schedules = dict(schedules or {})
        for name, shape in self._schedules.items():
            if name not in self.settings or shape not in _SHAPES:
                raise ValueError(
                    f"schedules maps one of {list(self.settings)} to one of {list(_SHAPES)}, not {name!r} to {shape!r}"
                )
        if max_grad_norm is not None and check_setting("max_grad_norm", max_grad_norm) == 0:
            raise ValueError("max_grad_norm=0 would stop all learning. To turn clipping off, use None (null).")
        if compile not in ("auto", True, False, "graph"):
            raise ValueError(f"compile must be auto, true, false or graph, not {compile!r}")
        parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]
        if compile == "auto":
            compile = parameters[0].is_cpu and sum(map(torch.numel, parameters)) < _LARGE
        self.step = step(loss, torch.optim.AdamW(parameters, eps=eps, fused=True), max_grad_norm, compile=compile)

    @property
    def loss(self) -> Any:
        return self.step.loss

    @loss.setter
    def loss(self, loss: Any) -> None:
        self.step.loss = loss

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.step.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.step.optimizer = optimizer

    def tune(self, name: str, value: float) -> None:
        """Hold a setting at this value from now on, in place of its schedule."""
        self.settings[name] = check_setting(name, value)
        self._schedules.pop(name, None)

    def update(self, batch: TensorDictBase, done: float) -> dict[str, float]:
        """Learn from a batch, and return metrics. `done` is the share of the run that came before it."""
        now = {
            name: value * _SHAPES[self._schedules.get(name, "constant")](done) for name, value in self.settings.items()
        }
        self._apply_to_optimizer(now)
        self._records: list[Values] = []
        with _flushing_denormals():
            extra = self._learn(batch, now, done)
        metrics = {}
        for key in {key: None for record in self._records for key in record if len(key) == 1}:
            values = torch.stack(
                [r[key] if not r[key].ndim else r[key].float().mean() for r in self._records if key in r]
            )
            metrics[name := key[0]] = values.float().mean().item()
            if name.startswith("loss") and not math.isfinite(metrics[name]):
                raise FloatingPointError(f"training has diverged: {name} is {metrics[name]}. Try a lower lr.")
        return metrics | extra | now

    def _apply_to_optimizer(self, settings: Mapping[str, float]) -> None:
        """An optimiser of the user's may have several groups, whose rates keep their proportions."""
        groups = self.optimizer.param_groups
        for group in groups:
            group.setdefault("lr_factor", float(group["lr"] / groups[0]["lr"]) if groups[0]["lr"] else 1.0)
        for group in groups:
            group["lr"] = settings["lr"] * group["lr_factor"]
        groups[0]["weight_decay"] = settings["weight_decay"]

    @abstractmethod
    def _learn(self, batch: TensorDictBase, settings: Mapping[str, float], done: float) -> dict[str, float]:
        """Call `_step`, and return any metrics besides the loss's."""

    def _step(self, minibatch: Values, *shape: int, diagnostics: bool = True) -> None:
        self._records.append(self.step.on_tensors(minibatch, shape, diagnostics))

    def inherit(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take what belongs with the policy's weights from the algorithm of another run, which may be of any kind."""

    def state_dict(self) -> dict[str, Any]:
        """Schedules have no state: they follow from the frame count."""
        loss = {name: tensor.detach() for name, tensor in weights_of(self.loss).items()}
        return {"loss": loss, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_weights(self.loss, state["loss"])
        self.optimizer.load_state_dict(state["optimizer"])
