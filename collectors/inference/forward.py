"""The ways to call a policy, and `select_forward`, which is the only place that chooses among them.

Each way turns the policy into a `PolicyFn`: a function from a flat dict of inputs to a flat dict of outputs.
To add one, write a subclass of `Forward`, and a case in `select_forward`.
"""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...common.cuda_graphs import GraphedPolicy
from ...common.keys import Values, as_key
from ...policies.interface import ActingNetwork, BuiltInPolicy, PolicyFn
from ..batches.copying import copy_array_or_tensor
from ..batches.layout import IS_INIT, ROOT_FLAGS, Layout
from ..batches.tensordicts import from_tensordict, to_tensordict
from .policy_copies import CopySettings


class Forward(ABC):
    """One way to call one policy, as that policy is now. A new one is chosen for each batch.

    Attributes:
        description: How the policy is called and why, for the debug log.
    """

    description: str

    @abstractmethod
    def acting(self) -> contextlib.AbstractContextManager[PolicyFn]:
        """Set the modes that the policy acts in. The function is valid in the block, for one set of envs."""

    @abstractmethod
    def on_random_action(self, values: Values, log_prob: torch.Tensor) -> None:
        """A random action of this log-probability has replaced the policy's. Mend the outputs that described that."""

    def check(self, values: Values) -> None:  # noqa: B027
        """Raise `ValueError` if one step's outputs show a fault that its action does not."""

    def finish(self, values: Values) -> None:  # noqa: B027
        """Check and complete the outputs of many steps, after `acting` has ended."""


def select_forward(
    policy: Any,
    layout: Layout,
    exploration: str | None,
    copy_settings: CopySettings | None = None,
    graphs: GraphedPolicy | None = None,
) -> Forward:
    """Choose the quickest way to call a policy that runs all of the user's code.

    Args:
        policy: A TensorDict module or function, a built-in policy's network, or None.
        layout: Of the envs.
        exploration: The name of one of TorchRL's `ExplorationType`s.
        copy_settings: Given if the policy is a worker's copy of the caller's.
        graphs: Given if the policy is to run as a CUDA graph.
    """
    forward: Forward
    network = acting_network_of(policy)
    if policy is None:
        return NoPolicyForward()
    if network is not None:
        forward = BuiltInForward(network, greedy=exploration not in ("RANDOM", None), stateless=graphs is not None)
    else:
        from .direct import direct_policy_fn  # This imports TorchRL.

        direct_fn = direct_policy_fn(policy, layout, samples=exploration == "RANDOM")
        if direct_fn is not None:
            forward = DirectForward(policy, layout, exploration, copy_settings, direct_fn)
        else:
            forward = TensorDictForward(policy, layout, exploration, copy_settings)
    if graphs is not None:
        forward = CudaGraphForward(forward, policy, graphs, exploration)
    return forward


def acting_network_of(policy: Any) -> ActingNetwork | None:
    """The network that can act in a built-in policy's place. A worker is sent only that, and then gets it back here."""
    if isinstance(policy, ActingNetwork):
        return policy
    if isinstance(policy, BuiltInPolicy):
        return policy.acting_network()
    return None


class NoPolicyForward(Forward):
    description = "is absent, so actions are random"

    def acting(self) -> contextlib.AbstractContextManager[PolicyFn]:
        return contextlib.nullcontext(lambda inputs: {})

    def on_random_action(self, values: Values, log_prob: torch.Tensor) -> None:
        """There are no other outputs."""


class BuiltInForward(Forward):
    """A built-in policy's network, on plain tensors or arrays. That is several times quicker than TensorDict modules.

    Args:
        stateless: Avoid the network's quickest function, which keeps noise in Python from one step to the next.
    """

    description = "is called as a bare network, since it is built in and unmodified"

    def __init__(self, network: ActingNetwork, greedy: bool, stateless: bool) -> None:
        self._network = network
        self._greedy = greedy
        self._stateless = stateless

    @contextlib.contextmanager
    def acting(self) -> Iterator[PolicyFn]:
        with torch.inference_mode():
            if self._stateless:
                yield functools.partial(self._network.forward, greedy=self._greedy)
            else:
                yield self._network.inference_fn(self._greedy)

    def on_random_action(self, values: Values, log_prob: torch.Tensor) -> None:
        self._network.on_random_action(values, log_prob.float())

    def check(self, values: Values) -> None:
        self._network.check(values)

    def finish(self, values: Values) -> None:
        self._network.finish(values)


class TensorDictForward(Forward):
    """Any module or function, on a TensorDict, as TorchRL's collectors would call it."""

    description = (
        "is called on a TensorDict, since it is neither a built-in policy nor a usual TorchRL module, or has a hook, "
        "a subclass or a layer that a short cut would skip"
    )

    def __init__(
        self, policy: Any, layout: Layout, exploration: str | None, copy_settings: CopySettings | None
    ) -> None:
        self._policy = policy
        self._groups = layout.groups
        self._exploration = exploration
        self._copy_settings = copy_settings
        self._env_keys = {*layout.before, *ROOT_FLAGS}  # The batch keeps the env's values of these.
        in_keys = getattr(policy, "in_keys", None)
        self._flags_to_give = [flag for flag in ROOT_FLAGS if in_keys is None or flag[0] in in_keys]

    @contextlib.contextmanager
    def acting(self) -> Iterator[PolicyFn]:
        import tensordict.nn
        import torchrl.modules

        interaction_type = None if self._exploration is None else tensordict.nn.InteractionType[self._exploration]
        with tensordict.nn.set_interaction_type(interaction_type), torchrl.modules.set_recurrent_mode(False):
            if self._copy_settings is None:
                # Inference mode is quicker, but a tensor that the policy made there and kept could not be trained.
                with torch.set_grad_enabled(False):
                    yield self._call
            else:
                with self._copy_settings.applied(), torch.inference_mode():
                    yield self._call

    def _call(self, inputs: Values) -> Values:
        given = {key: copy_array_or_tensor(value) for key, value in inputs.items()}
        for flag in self._flags_to_give:
            given[flag] = torch.zeros_like(inputs[IS_INIT])
        outputs = from_tensordict(self._call_on_tensordict(given))
        # The recurrent state stays among the outputs, since the policy may have changed it in place. Each is copied,
        # since it may be a buffer that the policy writes again.
        return {key: copy_array_or_tensor(value) for key, value in outputs.items() if key not in self._env_keys}

    def _call_on_tensordict(self, inputs: Values) -> Any:
        from tensordict import TensorDictBase

        data = to_tensordict(inputs, inputs[IS_INIT].shape[:1], self._groups)
        try:
            result = self._policy(data)
        except Exception as error:
            if self._takes_a_tensor(inputs):
                raise TypeError(
                    "a policy takes a TensorDict and writes to it, but this one takes a tensor. Wrap it: "
                    'TensorDictModule(network, in_keys=["observation"], out_keys=["action"]).'
                ) from error
            if isinstance(error, KeyError):
                error.add_note(f"The policy was given the keys {list(data.keys(True, leaves_only=True))}.")
            raise
        if result is None:
            return data
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"the policy returned a {type(result).__name__}, but it should write to the TensorDict that it is "
                "given and return that. Wrap it in TensorDictModule."
            )
        return result

    def _takes_a_tensor(self, inputs: Values) -> bool:
        """Whether a policy that has raised is a bare network, which is a common mistake."""
        if hasattr(self._policy, "in_keys"):
            return False
        first_input = next(iter(inputs.values()))
        try:
            return isinstance(self._policy(first_input), torch.Tensor | tuple)
        except Exception:
            return False

    def on_random_action(self, values: Values, log_prob: torch.Tensor) -> None:
        modules: list[Any] = list(self._policy.modules()) if isinstance(self._policy, torch.nn.Module) else []
        declared_keys = {
            as_key(key)
            for module in modules
            if getattr(module, "return_log_prob", False)
            for key in getattr(module, "log_prob_keys", ())
        }
        keys = [key for key in values if key in declared_keys or key[-1] == "action_log_prob"]
        for key in keys:
            # Only the whole action's log-probability is known. One that is written in several parts becomes NaN.
            if len(keys) == 1 and values[key].numel() == len(log_prob):
                values[key] = log_prob.to(values[key]).view_as(values[key])
            else:
                values[key] = torch.full_like(values[key], np.nan)

        # A built-in network inside the user's module may remember its action.
        if ("next", "previous_action") in values:
            for module in modules:
                if isinstance(module, ActingNetwork):
                    module.on_random_action(values, log_prob.float())


class DirectForward(TensorDictForward):
    """A usual TorchRL module, in the same modes, but through a function from `direct.py`."""

    description = "is called without a TensorDict, since it is a usual TensorDictModule or ProbabilisticActor"

    def __init__(
        self,
        policy: Any,
        layout: Layout,
        exploration: str | None,
        copy_settings: CopySettings | None,
        direct_fn: PolicyFn,
    ) -> None:
        super().__init__(policy, layout, exploration, copy_settings)
        self._direct_fn = direct_fn

    def _call(self, inputs: Values) -> Values:
        return self._direct_fn(inputs)


class CudaGraphForward(Forward):
    """Another way of calling, captured as a CUDA graph. `graphs` keeps the graphs from one batch to the next."""

    def __init__(self, inner: Forward, policy: Any, graphs: GraphedPolicy, exploration: str | None) -> None:
        self.description = f"{inner.description}; it runs as a CUDA graph, since cudagraph_policy=True"
        self._inner = inner
        self._policy = policy
        self._graphs = graphs
        self._exploration = exploration

    @contextlib.contextmanager
    def acting(self) -> Iterator[PolicyFn]:
        with self._inner.acting() as policy_fn:
            yield self._graphs.wrap(self._policy, policy_fn, self._exploration)

    def on_random_action(self, values: Values, log_prob: torch.Tensor) -> None:
        self._inner.on_random_action(values, log_prob)

    def check(self, values: Values) -> None:
        self._inner.check(values)

    def finish(self, values: Values) -> None:
        self._inner.finish(values)
