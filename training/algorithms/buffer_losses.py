"""What an `OffPolicyAlgorithm` asks of its loss for n-step returns and priorities, and how it gets the TD errors."""

from __future__ import annotations

from collections.abc import Iterator

from tensordict import TensorDictBase
from torch import nn
from torchrl import objectives
from torchrl.objectives.value import TD0Estimator

from ...common.keys import Key, as_key
from ..compiled.gradients import LossPart, RunLoss
from .buffers.n_step import STEPS
from .buffers.prioritized_buffer import WEIGHT
from .losses import unwrap_loss

TD_ERROR: Key = ("priority", "td_error")  # A result that is nested stays out of the metrics.

# What these write as `td_error` is squared. TorchRL's other losses write its absolute value.
_SQUARING_LOSSES = (
    objectives.CQLLoss,
    objectives.DDPGLoss,
    objectives.DiscreteCQLLoss,
    objectives.DQNLoss,
    objectives.IQLLoss,
    objectives.REDQLoss,
    objectives.TD3BCLoss,
    objectives.TD3Loss,
)


def run_with_td_errors(run_loss: RunLoss, loss: nn.Module, minibatch: TensorDictBase) -> Iterator[LossPart]:
    """Run the loss as `run_loss` does, and add each transition's absolute TD error to its results."""
    torchrl_loss = unwrap_loss(loss)
    key = _tensor_key(torchrl_loss, "priority", default="td_error")
    for results, fraction in run_loss(loss, minibatch):
        errors = minibatch.get(key, None)
        if errors is None:
            raise ValueError(f"a prioritised buffer needs a loss that writes {key} to the whole minibatch")
        if isinstance(torchrl_loss, _SQUARING_LOSSES):
            errors = errors.sqrt()
        yield LossPart(results.set(TD_ERROR, errors.detach().float()), fraction)


def check_reads_weights(loss: nn.Module) -> None:
    """Raise `ValueError` if the loss would learn from prioritised draws as if they were uniform."""
    loss = unwrap_loss(loss)
    is_turned_off = getattr(loss, "use_prioritized_weights", True) is False
    if is_turned_off or not _declares(loss, WEIGHT):
        raise ValueError(
            f"a prioritised buffer needs a loss that weighs each transition by its {WEIGHT[0]}, and "
            f"{type(loss).__name__} does not. If yours does, list that among its in_keys."
        )


def check_reads_steps(loss: nn.Module) -> None:
    """Raise `ValueError` if the loss would discount an n-step transition as if it had one step."""
    loss = unwrap_loss(loss)
    has_estimator = getattr(loss, "default_value_estimator", None) is not None
    if has_estimator and isinstance(loss.value_estimator, TD0Estimator) and _declares(loss.value_estimator, STEPS):
        return
    if not _declares(loss, STEPS):
        raise ValueError(
            f"n_steps needs a loss that raises gamma to the power of {STEPS[0]}, as TorchRL's TD(0) estimator does, "
            f"and {type(loss).__name__} does not. If yours does, list that among its in_keys."
        )


def _declares(module: nn.Module, key: Key) -> bool:
    """Whether the module says that it reads this key: as TorchRL's do, or else among its `in_keys`."""
    if _tensor_key(module, key[0], default=None) == key[0]:
        return True
    return key in map(as_key, getattr(module, "in_keys", ()))


def _tensor_key(module: nn.Module, name: str, default: str | None) -> str | Key | None:
    return getattr(getattr(module, "tensor_keys", None), name, default)
