"""One step of acting. Rollouts, evaluations and `PolicyRunner` all act through this class."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...common.keys import Key, Values
from ...policies.interface import PolicyFn
from ..batches.copying import copy_array_or_tensor
from ..batches.layout import IS_INIT
from .forward import Forward
from .random_actions import RandomActions
from .recurrent_state import find_state_sources, zero_where_reset
from .staging import Staging


class Decision(NamedTuple):
    """What the policy was given in one step, and what came of it. Each value has a row for each env.

    Attributes:
        inputs: The observations, and `is_init`.
        values: The recurrent state that the policy started from, and all that it wrote.
    """

    inputs: Values
    values: Values

    def replace_rows(self, rows: list[int], other: Decision) -> Decision:
        return Decision(_replace_rows(self.inputs, rows, other.inputs), _replace_rows(self.values, rows, other.values))


def _replace_rows(values: Values, rows: list[int], others: Values) -> Values:
    replaced = {key: copy_array_or_tensor(value) for key, value in values.items()}
    for key, value in replaced.items():
        value[rows] = others[key][rows]
    return replaced


class Inference:
    """Acts for a fixed set of envs, for one batch, and owns their recurrent state meanwhile.

    At each step, call `decide`, have the staging write the actions, let the envs step, and call `commit`. Until
    `commit`, a step can be decided again.

    Args:
        forward: How the policy is called.
        policy_fn: What `forward.acting()` gave. That block must stay open while this object acts.
        staging: Of the envs' arrays.
        recurrent_state: To start from.
        random_actions: If given, these replace the policy's actions. The policy still runs, so that its state stays
            true, and every batch has the same keys.
    """

    def __init__(
        self,
        forward: Forward,
        policy_fn: PolicyFn,
        staging: Staging,
        recurrent_state: Values,
        random_actions: RandomActions | None = None,
    ) -> None:
        self._forward = forward
        self._policy_fn = policy_fn
        self._staging = staging
        self._random_actions = random_actions
        self._state = recurrent_state
        self._state_sources: dict[Key, Key] | None = None  # The first step shows these.

    def decide(self) -> Decision:
        """Choose actions for the observations that are in the arrays now."""
        inputs = self._staging.inputs()
        state = self._state
        if not state:
            values = self._policy_fn(inputs)
        else:
            if self._staging.arrays[IS_INIT].any():
                state = zero_where_reset(state, inputs[IS_INIT])
            values = state | self._policy_fn(inputs | state)
        if self._random_actions is not None:
            values = self._with_random_actions(values, self._random_actions)
        return Decision(inputs, values)

    def _with_random_actions(self, values: Values, random_actions: RandomActions) -> Values:
        draw = random_actions.draw(self._staging.arrays)
        if self._state_sources is None:
            # An action of the policy's that does not fit is an error now, and not only after the warm-up.
            self._staging.write_actions(draw.actions | values)

        values = dict(values)
        for key, action in draw.actions.items():
            values[key] = self._like_the_policys(action, values.get(key))
        self._forward.on_random_action(values, torch.from_numpy(draw.log_prob).to(self._staging.device))
        for group, log_probs in draw.agent_log_probs.items():
            written = values.get((group, "action_log_prob"))
            if written is not None and written.numel() == log_probs.size:
                values[group, "action_log_prob"] = torch.from_numpy(log_probs).to(written).view_as(written)
        return values

    def _like_the_policys(self, action: Any, policys_action: Any) -> Any:
        """Give a random action the dtype and device of the one that it replaces, if there is one."""
        if action.dtype == object:
            return action
        if policys_action is None:
            return torch.from_numpy(action).to(self._staging.device)
        return torch.from_numpy(action).to(torch.as_tensor(policys_action))

    def commit(self, decision: Decision) -> None:
        """Carry the recurrent state on to the next step."""
        values = decision.values
        if self._state_sources is None:
            self._state_sources = self._inspect_first_step(values)
        if self._state or self._state_sources:
            state = {key: values.get(key, value) for key, value in self._state.items()}
            self._state = state | {key: values[source] for key, source in self._state_sources.items()}

    def _inspect_first_step(self, values: Values) -> dict[Key, Key]:
        """Check which keys the policy writes, and return the sources of its recurrent state."""
        # A TorchRL env may list the policy's declared state among its observations.
        declared = {("next", *key) for key in self._state}
        clashes = (values.keys() & self._staging.layout.reserved_keys) - declared
        if clashes:
            raise ValueError(f"the policy wrote {sorted(clashes)}, where the batch has the env's data. Use other keys.")

        sources = find_state_sources(values)
        for key, source in sources.items():
            # A state that the policy has not declared did not exist before this step, but every row needs the key.
            if key not in values:
                values[key] = torch.zeros_like(values[source])
        return sources

    def finish(self, values: Values) -> None:
        """Check and complete the values of many steps, after the `acting` block has ended."""
        self._forward.finish(values)

    def recurrent_state(self) -> Values:
        """Return a copy. If it is taken after the `acting` block, its tensors are ordinary ones, as autograd needs."""
        return {key: value.clone() for key, value in self._state.items()}
