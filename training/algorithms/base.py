"""`Algorithm`, the base class of rollspec's algorithms and of the user's. The trainer calls `update` for each batch."""

from __future__ import annotations

import contextlib
import math
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from ...common.keys import Values, as_key
from ...common.weights import load_weights, weights_of
from ..compiled.denormals import flushing_denormals
from ..compiled.gradients import RunLoss, run_on_whole_minibatch
from ..compiled.loss_step import LossStep
from ..ranks.ranks import learning_ranks
from .losses import build_lazy_parts
from .minibatches import any_tensor
from .optimizer_settings import apply_settings, optimizer_state
from .schedules import ScheduleConfig, apply_schedules, parse_schedules
from .settings import check_setting

if TYPE_CHECKING:
    from ...collectors import MultiSyncCollector

# From this many parameters on, the arithmetic outweighs the Python that tracing saves.
_MAX_TRACED_PARAMETERS = 1_000_000


class Algorithm(ABC):
    """Owns the optimiser, the `LossStep`, schedules, live tuning, metrics and saved state.

    A subclass is called with the policy and the specs. It builds its loss, and overrides `learn` to call `optimize` on
    minibatches. If it has state of its own, it extends `state_dict` and `load_state_dict`.

    Args:
        loss: Its parameters are the ones that AdamW trains.
        settings: The numbers that can change during a run. `lr` and any `weight_decay` go to the optimiser.
        schedules: By a setting's name: `"linear"` or `"cosine"`, down to 0 over the run; a mapping such as
            `{"kind": "cosine", "warmup": 0.05, "end": 1e-5}`, whose warm-up is a share of the run; or a function from
            the share of the run that is done to a factor on the setting.
        max_grad_norm: None does not clip.
        compile: As for `LossStep`. "auto" traces on the CPU, for under a million parameters.
        adam_epsilon: AdamW's `eps`.
        run_loss: As for `LossStep`.

    Attributes:
        settings: Their values before any schedule is applied.
        step: The `LossStep`, which holds the loss and the optimiser.
        ranks: Under `torchrun`, the processes whose gradients `optimize` averages. Each must call it equally often.
    """

    def __init__(
        self,
        loss: LossModule,
        settings: Mapping[str, float],
        *,
        schedules: Mapping[str, ScheduleConfig] | None = None,
        max_grad_norm: float | None = None,
        compile: bool | str = "auto",
        adam_epsilon: float = 1e-8,
        run_loss: RunLoss = run_on_whole_minibatch,
    ) -> None:
        if "lr" not in settings:
            raise ValueError(f"an algorithm's settings need an lr, and these have only {list(settings)}")
        self.ranks = learning_ranks()
        self.settings = {name: check_setting(name, value) for name, value in settings.items()}
        self._schedules = parse_schedules(schedules, self.settings)
        if max_grad_norm is not None and check_setting("max_grad_norm", max_grad_norm) == 0:
            raise ValueError("max_grad_norm=0 would stop all learning. To turn clipping off, use None (null).")
        if compile not in ("auto", True, False, "graph"):
            raise ValueError(f"compile must be auto, true, false or graph, not {compile!r}")

        parameters = _trainable_parameters(loss)
        if compile == "auto":
            compile = _is_worth_tracing(parameters)
        self._default_optimizer = torch.optim.AdamW(parameters, eps=adam_epsilon, weight_decay=0.0, fused=True)
        apply_settings(self._default_optimizer, self.settings, warn=False)
        self.step = LossStep(loss, self._default_optimizer, max_grad_norm, compile=compile, run_loss=run_loss)
        self._prepared_loss = loss
        self._was_just_loaded = False
        self._loss_outputs: list[Values] = []  # One entry for each call of `optimize` in the current update.

    @property
    def loss(self) -> LossModule:
        """The loss, which may be replaced. The default optimiser then trains the new one's parameters."""
        return self.step.loss

    @loss.setter
    def loss(self, loss: LossModule) -> None:
        self._warn_if_just_loaded("loss")
        if self.optimizer is self._default_optimizer:
            _replace_parameters(self.optimizer, _trainable_parameters(loss))
        else:
            _warn_of_untrained_parameters(loss, self._prepared_loss, self.optimizer)
        self.step.loss = loss
        self._prepared_loss = loss
        self.prepare_loss()

    def prepare_loss(self) -> None:  # noqa: B027
        """Make a loss that has replaced the first ready for its first step. By default it needs nothing."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimiser, which may be replaced, or given a torch scheduler."""
        return self.step.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._warn_if_just_loaded("optimizer")
        self.step.optimizer = optimizer

    def _warn_if_just_loaded(self, name: str) -> None:
        if self._was_just_loaded:
            warnings.warn(
                f"the algorithm's {name} was replaced after its checkpoint was loaded, and so starts afresh. "
                "To resume exactly, replace it in the function that builds the algorithm.",
                stacklevel=3,
            )

    def attach_collector(self, collector: MultiSyncCollector) -> None:  # noqa: B027
        """Look at the collector whose batches will come, and raise if they cannot be learned from.

        `train` calls this once, before the first batch and before any checkpoint is loaded. By default it does nothing.
        """

    def update(self, batch: TensorDictBase, done: float) -> dict[str, float]:
        """Learn from a batch, and return metrics.

        Args:
            batch: As the collector gave it.
            done: The share of the run that came before the batch, from 0 to 1. It is not an episode's flag.
        """
        if self.step.loss is not self._prepared_loss:  # The user has replaced it there.
            self.loss = self.step.loss
        self._was_just_loaded = False
        settings = apply_schedules(self.settings, self._schedules, done)
        settings |= apply_settings(self.optimizer, settings)
        self._loss_outputs = []
        fixed_networks = self.step.fixed_networks() if _runs_no_user_code(self) else contextlib.nullcontext()
        with flushing_denormals(), fixed_networks:
            other_metrics = self.learn(batch, settings, done)
        loss_metrics = _average(self._loss_outputs)
        _check_finite(loss_metrics)
        if other_metrics is None:
            return loss_metrics | settings
        return loss_metrics | other_metrics | settings

    @abstractmethod
    def learn(
        self, batch: TensorDictBase, settings: Mapping[str, float], fraction_done: float
    ) -> dict[str, float] | None:
        """Call `optimize` on minibatches, and return None or some metrics besides the loss's. `update` calls this.

        Args:
            batch: As the collector gave it.
            settings: Their values for this batch, with schedules and live tuning applied.
            fraction_done: The share of the run that came before the batch.
        """

    def optimize(self, minibatch: Values | TensorDictBase, *, batch_dims: int = 1, diagnostics: bool = True) -> Values:
        """Take one step of the optimiser, and return the loss's results. They are averaged into this update's metrics.

        Args:
            minibatch: A TensorDict; or, which is quicker, tensors by tuples of names, such as `("next", "reward")`.
                The results have that second form.
            batch_dims: How many leading dimensions such tensors all share: 1 for frames, and 2 for sequences.
            diagnostics: For such tensors, False leaves out all results but the `loss*` entries, which is quicker.
        """
        if isinstance(minibatch, TensorDictBase):
            results = self.step(minibatch).items(include_nested=True, leaves_only=True)
            outputs = {as_key(key): value for key, value in results}
        else:
            shape = any_tensor(minibatch).shape[:batch_dims]
            outputs = self.step.on_tensors(minibatch, shape, diagnostics)
        self._loss_outputs.append(outputs)
        return outputs

    def tune(self, name: str, value: float) -> None:
        """Hold a setting at this value from now on, in place of its schedule."""
        if name not in self.settings:
            warnings.warn(
                f"{name!r} is not among the settings {list(self.settings)}, so it is only logged", stacklevel=2
            )
        self.settings[name] = check_setting(name, value)
        self._schedules.pop(name, None)
        apply_settings(self.optimizer, {name: self.settings[name]}, warn=False)

    def inherit(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take what belongs with the policy's weights from the `state_dict` of another run's algorithm.

        That algorithm may be of any kind. By default nothing is taken.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint saves: the loss and the optimiser. Schedules follow from the frame count."""
        loss_weights = {name: tensor.detach() for name, tensor in weights_of(self.loss).items()}
        return {"loss": loss_weights, "optimizer": optimizer_state(self.optimizer)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`."""
        build_lazy_parts(self.loss, state["loss"])
        load_weights(self.loss, state["loss"])
        self.optimizer.load_state_dict(state["optimizer"])
        apply_settings(self.optimizer, {})  # This notes the loaded values, before a torch scheduler can change them.
        self._was_just_loaded = True


def _trainable_parameters(loss: LossModule) -> list[Tensor]:
    return [parameter for parameter in loss.parameters() if parameter.requires_grad]


def _replace_parameters(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """Make these the optimiser's first group. Those that it had already keep their moments."""
    first_group, *added_groups = optimizer.param_groups
    in_added_groups = {parameter for group in added_groups for parameter in group["params"]}
    for dropped in set(first_group["params"]) - set(parameters):
        optimizer.state.pop(dropped, None)
    first_group["params"] = [parameter for parameter in parameters if parameter not in in_added_groups]


def _warn_of_untrained_parameters(loss: LossModule, old_loss: LossModule, optimizer: torch.optim.Optimizer) -> None:
    """Those of the old loss do not count, since the user may have left some out of the optimiser on purpose."""
    new_parameters = set(_trainable_parameters(loss)) - set(old_loss.parameters())
    in_optimizer = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if new_parameters - in_optimizer:
        warnings.warn(
            f"the new loss has parameters that your {type(optimizer).__name__} lacks, and they will not be trained. "
            "Replace the loss first, and then the optimizer.",
            stacklevel=3,
        )


def _runs_no_user_code(algorithm: Algorithm) -> bool:
    """Whether all that runs between two of its steps is ours. The user's code might change a network there."""
    parts = [algorithm, getattr(algorithm, "replay_buffer", algorithm)]
    classes = {kind for part in parts for kind in type(part).__mro__} - {ABC, object}
    namespaces = [vars(owner) for owner in (*classes, *parts)]
    method_names = {name for kind in classes for name, value in vars(kind).items() if callable(value)}
    methods = [namespace[name] for namespace in namespaces for name in method_names & namespace.keys()]
    # A function's own `__module__` would not do, since `functools.wraps` copies it.
    return all(getattr(method, "__globals__", {}).get("__name__", "").startswith("rollspec.") for method in methods)


def _is_worth_tracing(parameters: Sequence[Tensor]) -> bool:
    num_parameters = sum(parameter.numel() for parameter in parameters)
    return parameters[0].is_cpu and num_parameters < _MAX_TRACED_PARAMETERS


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
