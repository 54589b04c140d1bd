"""`Algorithm`, the base class of PPO, DQN and SAC. The trainer calls its `update` once for each batch."""

from __future__ import annotations

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from ...common.keys import Values
from ...common.weights import load_weights, weights_of
from ..compiled.loss_step import LossStep
from .minibatches import any_tensor
from .settings import apply_schedules, check_schedules, check_setting

# From this many parameters on, the arithmetic outweighs the Python that tracing saves.
_MAX_TRACED_PARAMETERS = 1_000_000


class Algorithm(ABC):
    """Owns the optimiser, the `LossStep`, schedules, live tuning, metrics and saved state.

    A subclass builds its loss, and overrides `learn` to call `optimize` on minibatches.

    Args:
        loss: Its parameters are the ones that AdamW trains.
        settings: The numbers that can change during a run. `lr` and any `weight_decay` go to the optimiser.
        schedules: Settings that decay to 0 over the run, such as `{"lr": "linear"}` or `"cosine"`.
        max_grad_norm: None does not clip.
        compile: As for `LossStep`. "auto" traces on the CPU, for under a million parameters.
        adam_epsilon: AdamW's `eps`.
        make_step: Called as `LossStep` is, for an algorithm that needs a subclass of it.

    Attributes:
        settings: Their values before any schedule is applied.
        step: The `LossStep`, which holds the loss and the optimiser.
    """

    def __init__(
        self,
        loss: LossModule,
        settings: Mapping[str, float],
        *,
        schedules: Mapping[str, str] | None = None,
        max_grad_norm: float | None = None,
        compile: bool | str = "auto",
        adam_epsilon: float = 1e-8,
        make_step: Callable[..., LossStep] = LossStep,
    ) -> None:
        self.settings = {name: check_setting(name, value) for name, value in settings.items()}
        self._schedules = dict(schedules) if schedules else {}
        check_schedules(self._schedules, self.settings)
        if max_grad_norm is not None and check_setting("max_grad_norm", max_grad_norm) == 0:
            raise ValueError("max_grad_norm=0 would stop all learning. To turn clipping off, use None (null).")
        if compile not in ("auto", True, False, "graph"):
            raise ValueError(f"compile must be auto, true, false or graph, not {compile!r}")

        parameters = _trainable_parameters(loss)
        if compile == "auto":
            compile = _is_worth_tracing(parameters)
        self._default_optimizer = torch.optim.AdamW(parameters, eps=adam_epsilon, fused=True)
        self.step = make_step(loss, self._default_optimizer, max_grad_norm, compile=compile)
        self._loss_outputs: list[Values] = []  # One entry for each call of `optimize` in the current update.

    @property
    def loss(self) -> LossModule:
        """The loss, which may be replaced. The default optimiser then trains the new one's parameters."""
        return self.step.loss

    @loss.setter
    def loss(self, loss: LossModule) -> None:
        self.step.loss = loss
        if self.optimizer is self._default_optimizer:
            _replace_parameters(self.optimizer, _trainable_parameters(loss))
        self._prepare_loss()

    def _prepare_loss(self) -> None:  # noqa: B027
        """Make a loss that has replaced the first ready for its first step. By default it needs nothing."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.step.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.step.optimizer = optimizer

    def update(self, batch: TensorDictBase, done: float) -> dict[str, float]:
        """Learn from a batch, and return metrics.

        Args:
            batch: As the collector gave it.
            done: The share of the run that came before the batch, from 0 to 1. It is not an episode's flag.
        """
        settings = apply_schedules(self.settings, self._schedules, done)
        _configure_optimizer(self.optimizer, settings)
        self._loss_outputs = []
        with _flushing_denormals():
            other_metrics = self.learn(batch, settings, done)
        loss_metrics = _average(self._loss_outputs)
        _check_finite(loss_metrics)
        return loss_metrics | other_metrics | settings

    @abstractmethod
    def learn(self, batch: TensorDictBase, settings: Mapping[str, float], fraction_done: float) -> dict[str, float]:
        """Call `optimize` on minibatches, and return any metrics besides the loss's. `update` calls this.

        Args:
            batch: As the collector gave it.
            settings: Their values for this batch, with schedules and live tuning applied.
            fraction_done: The share of the run that came before the batch.
        """

    def optimize(self, minibatch: Values, *, batch_dims: int = 1, diagnostics: bool = True) -> None:
        """Take one step of the optimiser. What the loss returns is averaged into the metrics of this update.

        Args:
            minibatch: Tensors by tuples of names, such as `("next", "reward")`.
            batch_dims: How many leading dimensions they all share: 1 for frames, and 2 for sequences.
            diagnostics: False leaves out all but the `loss*` entries, which is quicker.
        """
        shape = any_tensor(minibatch).shape[:batch_dims]
        outputs = self.step.on_tensors(minibatch, shape, diagnostics)
        self._loss_outputs.append(outputs)

    def tune(self, name: str, value: float) -> None:
        """Hold a setting at this value from now on, in place of its schedule."""
        self.settings[name] = check_setting(name, value)
        self._schedules.pop(name, None)

    def inherit(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take what belongs with the policy's weights from the `state_dict` of another run's algorithm.

        That algorithm may be of any kind. By default nothing is taken.
        """

    def state_dict(self) -> dict[str, Any]:
        """Schedules have no state: they follow from the frame count."""
        loss_weights = {name: tensor.detach() for name, tensor in weights_of(self.loss).items()}
        return {"loss": loss_weights, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_weights(self.loss, state["loss"])
        self.optimizer.load_state_dict(state["optimizer"])


def _trainable_parameters(loss: LossModule) -> list[Tensor]:
    return [parameter for parameter in loss.parameters() if parameter.requires_grad]


def _replace_parameters(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """Make these the optimiser's first group. Those that it had already keep their moments."""
    first_group, *added_groups = optimizer.param_groups
    in_added_groups = {parameter for group in added_groups for parameter in group["params"]}
    for dropped in set(first_group["params"]) - set(parameters):
        optimizer.state.pop(dropped, None)
    first_group["params"] = [parameter for parameter in parameters if parameter not in in_added_groups]


def _is_worth_tracing(parameters: Sequence[Tensor]) -> bool:
    num_parameters = sum(parameter.numel() for parameter in parameters)
    return parameters[0].is_cpu and num_parameters < _MAX_TRACED_PARAMETERS


def _configure_optimizer(optimizer: torch.optim.Optimizer, settings: Mapping[str, float]) -> None:
    """A user's optimiser may have several groups. The settings drive the first, and the rates stay in proportion."""
    first_group = optimizer.param_groups[0]
    first_lr = first_group["lr"]
    for group in optimizer.param_groups:
        if "lr_factor" not in group:
            group["lr_factor"] = float(group["lr"] / first_lr) if first_lr else 1.0
        group["lr"] = settings["lr"] * group["lr_factor"]
    first_group["weight_decay"] = settings.get("weight_decay", 0.0)


@contextlib.contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Treat the tiniest floats as zero, since a processor is many times slower on them.

    Adam's moments decay into that range for any unit that gets no gradient.
    """
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _average(loss_outputs: Sequence[Values]) -> dict[str, float]:
    """The mean of each entry that is not nested, over the steps that returned it."""
    histories: dict[str, list[Tensor]] = defaultdict(list)
    for outputs in loss_outputs:
        for key, value in outputs.items():
            if len(key) == 1:
                scalar = value.float().mean() if value.ndim else value
                histories[key[0]].append(scalar)
    return {name: torch.stack(history).float().mean().item() for name, history in histories.items()}


def _check_finite(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        if name.startswith("loss") and not math.isfinite(value):
            raise FloatingPointError(f"training has diverged: {name} is {value}. Try a lower lr.")
