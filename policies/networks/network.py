"""The network that chooses one agent's actions, from a flat dict of tensors to a flat dict of tensors.

A policy calls its `forward`, a loss its `distribution_args`, and a collector the function that `inference_fn` returns.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...common.keys import Key, Values
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import MASK
from ..interface import ActingNetwork, PolicyFn
from .body import PREVIOUS_ACTION, Body, BodyFn
from .encoders import TensorFn
from .heads import LOG_PROB, DistributionArgs, Head, NoiseBuffer
from .layers import MLP
from .numpy_acting import NumpyBody, NumpyMLP, has_numpy_form, numpy_policy_fn
from .spec_signature import SpecSignature

# For how many steps a collector draws noise at once. Another number would change the actions that a seed gives.
_NOISE_STEPS = 32
_NEXT_PREVIOUS_ACTION: Key = ("next", *PREVIOUS_ACTION)


class NetworkKeys(NamedTuple):
    """Where in a batch a network reads and writes."""

    body_inputs: list[Key]
    mask: Key | None
    state_shapes: dict[Key, tuple[int, ...]]  # The state is read here, and written under "next".
    distribution_args: dict[str, Key]  # The arguments of the action's distribution, such as `logits`, by name.
    action: Key
    log_prob: Key | None

    @property
    def inputs(self) -> list[Key]:
        if self.mask is None:
            return self.body_inputs
        return [*self.body_inputs, self.mask]

    @property
    def next_state(self) -> list[Key]:
        return [("next", *key) for key in self.state_shapes]

    @property
    def outputs(self) -> list[Key]:
        keys = [*self.distribution_args.values(), self.action]
        if self.log_prob is not None:
            keys.append(self.log_prob)
        return keys + self.next_state


class Network(nn.Module, ActingNetwork):
    """A body, an MLP and a head. `ActingNetwork` describes the methods that a collector calls."""

    def __init__(self, body: Body, mlp: MLP, head: Head, specs: EnvSpecs, obey_mask: bool) -> None:
        """With `obey_mask`, the network obeys the env's action mask if the specs have one."""
        super().__init__()
        self.body = body
        self.mlp = mlp
        self.head = head
        self.masked = obey_mask and _has_mask_for(head, specs)
        self.signature = SpecSignature(specs, body.observation_keys, obey_mask)

    @property
    def keys(self) -> NetworkKeys:
        body = self.body
        head = self.head
        return NetworkKeys(
            body_inputs=body.input_keys,
            mask=MASK if self.masked else None,
            state_shapes={key: (size,) for key, size in body.state_sizes.items()},
            distribution_args={name: (name,) for name in head.argument_names},
            action=head.action_key,
            log_prob=LOG_PROB if head.has_log_prob else None,
        )

    def distribution_args(self, inputs: Values, sequences: bool = False) -> DistributionArgs:
        """Return the arguments of the action's distribution."""
        features = self.body(inputs, sequences).features
        output = self.mlp(features).float()
        mask = inputs[MASK] if self.masked else None
        return self.head.distribution_args(output, mask)

    def update_normalization(self, batch: Values) -> None:
        self.body.update_normalization(batch)

    def forward(self, inputs: Values, greedy: bool, sequences: bool = False) -> Values:
        noise = None if greedy else NoiseBuffer(self.head, num_steps=1)
        act = self._torch_policy_fn(lambda inputs: self.body(inputs, sequences), self.mlp, noise)
        outputs = act(inputs)
        self._add_log_prob(outputs)
        return outputs

    def greedy(self, inputs: Values) -> Values:
        act = self._torch_policy_fn(self.body, self.mlp, noise=None)
        return act(inputs)

    def inference_fn(self, greedy: bool) -> PolicyFn:
        """Choose the quickest form of this network. Each part runs in NumPy where it can, and otherwise in torch."""
        body = self.body
        head = self.head
        noise = None if greedy else NoiseBuffer(head, _NOISE_STEPS)

        # All in torch: the MLP is large, or on a GPU, or has a part that NumPy lacks.
        if not NumpyMLP.supports(self.mlp):
            return self._torch_policy_fn(body.inference_fn(), self.mlp.forward, noise)

        # Only the MLP in NumPy: there is state to carry, or the head has no copy in NumPy.
        mlp = NumpyMLP(self.mlp)
        if body.state_sizes or not has_numpy_form(head):
            return self._torch_policy_fn(body.inference_fn(), mlp.forward_tensor, noise)

        # Only the body in torch: the observation needs more encoding than a flat vector does.
        if not NumpyBody.supports(body):
            return numpy_policy_fn(body.array_features_fn(), mlp, head, self.masked, noise)

        # All in NumPy.
        return numpy_policy_fn(NumpyBody(body).features, mlp, head, self.masked, noise)

    def on_random_action(self, outputs: Values, log_prob: Tensor) -> None:
        head = self.head
        if head.has_log_prob:
            outputs[LOG_PROB] = log_prob
        if PREVIOUS_ACTION in self.body.state_sizes:
            outputs[_NEXT_PREVIOUS_ACTION] = head.encode(outputs[head.action_key])

    def check(self, outputs: Values) -> None:
        # The action itself may not show it, since `argmax` makes a valid action of NaN.
        name = self.head.argument_names[0]
        values = outputs[(name,)]
        is_nan = np.isnan(values) if isinstance(values, np.ndarray) else values.isnan()
        if is_nan.any():
            raise ValueError(f"the policy's {name}, and so its action, hold NaN. Has training diverged?")

    @torch.no_grad()
    def finish(self, outputs: Values) -> None:
        head = self.head
        outputs[head.action_key] = torch.as_tensor(outputs[head.action_key])
        for name in head.argument_names:
            outputs[(name,)] = torch.as_tensor(outputs[(name,)])
        self.check(outputs)
        self._add_log_prob(outputs)

    def _torch_policy_fn(self, body_fn: BodyFn, mlp_fn: TensorFn, noise: NoiseBuffer | None) -> PolicyFn:
        """Return a function that acts with these forms of the body and the MLP. With no `noise`, it is greedy."""
        # These are looked up once, since finding a submodule takes as long as a small tensor operation.
        head = self.head
        masked = self.masked
        reads_previous_action = PREVIOUS_ACTION in self.body.state_sizes
        first_argument = head.argument_names[0]
        action_key = head.action_key

        def act(inputs: Values) -> Values:
            encoded = body_fn(inputs)
            mask = inputs[MASK] if masked else None
            arguments = head.distribution_args(mlp_fn(encoded.features), mask)
            step_noise = None if noise is None else noise.next_like(arguments[first_argument])
            action = head.choose(arguments, step_noise)

            outputs: Values = {}
            for key, value in encoded.next_state.items():
                outputs["next", *key] = value
            for name, value in arguments.items():
                outputs[(name,)] = value
            outputs[action_key] = action
            if reads_previous_action:
                outputs[_NEXT_PREVIOUS_ACTION] = head.encode(action)
            return outputs

        return act

    def _add_log_prob(self, outputs: Values) -> None:
        """Add the action's log-probability, unless `on_random_action` has given one."""
        head = self.head
        if head.has_log_prob and LOG_PROB not in outputs:
            arguments = {name: outputs[(name,)] for name in head.argument_names}
            action = outputs[head.action_key].detach()
            outputs[LOG_PROB] = head.distribution(arguments).log_prob(action)


def _has_mask_for(head: Head, specs: EnvSpecs) -> bool:
    """Whether the env has an action mask. Raises `ValueError` if it has one that the head cannot obey."""
    shapes = {leaf.key: leaf.shape for leaf in leaves_of(specs).observation}
    if MASK not in shapes:
        return False
    if not head.can_mask or shapes[MASK] != (head.input_size,):
        raise ValueError(
            f"the env's action_mask, of shape {shapes[MASK]}, does not have an entry for each option of a discrete "
            "action. Pass masked=False to ignore it."
        )
    return True
