"""`PolicyRunner`: a policy as a function of arrays, for users' own loops."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from ..common.arguments import whole_number
from ..common.global_rng import RngScope
from ..common.keys import Values
from ..common.seeds import SeedPurpose, derive_seed, draw_seed, seed_sequence
from ..specs import EnvSpecs
from ..specs.leaves import Array
from .batches.layout import IS_INIT, Arrays, Layout
from .batches.masks import mask_arrays
from .batches.nesting import join_leaves
from .batches.observations import observation_arrays
from .inference.devices import resolve_device
from .inference.exportable import ExportablePolicy, sample_observations
from .inference.forward import select_forward
from .inference.inference import Inference
from .inference.preparing import exploration_name, prepare_policy
from .inference.random_actions import RandomActions
from .inference.recurrent_state import initial_state
from .inference.staging import staging_for


class PolicyRunner:
    """Takes batched observations as a vector env gives them, and returns actions as it takes them.

    Each call uses the policy as it is then: its weights, its attributes and its `eval()` mode. A recurrent policy's
    state is carried from one call to the next.

    Args:
        policy: Any that a collector takes. None gives random legal actions.
        specs: The env's.
        seed: Gives the runner random generators of its own. With None, the policy draws from the global ones.
        device: Where the policy is moved to run. By default it stays where it is.
        exploration_type: TorchRL's, or its name. By default the likeliest action is taken; `"random"` samples.

    Raises:
        SpecMismatchError: A built-in policy was built for other specs.
    """

    def __init__(
        self,
        policy: Any,
        specs: EnvSpecs,
        *,
        seed: int | None = None,
        device: str | torch.device | None = None,
        exploration_type: Any = "deterministic",
    ) -> None:
        if not isinstance(specs, EnvSpecs):
            raise TypeError(f"specs are such as envs.specs or SpecRegistry().get(env), not {specs!r}")
        self._layout = Layout(specs)
        self._exploration = exploration_name(exploration_type)
        self._device = resolve_device(device, policy)

        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._rng_scope: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._seed is not None:
            self._rng_scope = RngScope(derive_seed(self._seed, SeedPurpose.GLOBALS, 0, 0))
        action_seed = draw_seed() if self._seed is None else self._seed
        self._action_rng = np.random.default_rng(seed_sequence(action_seed, SeedPurpose.ACTIONS))

        self._num_rows = 0  # Of the last call, or 0 before the first.
        self._recurrent_state: Values | None = None
        self._policy: Any = None
        self.policy = policy

    @property
    def policy(self) -> Any:
        """Setting another starts its recurrent state at zero."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not None:
            prepare_policy(policy, self._layout, self._device, self._seed)
        if policy is not self._policy:
            self._recurrent_state = None
        self._policy = policy

    def reset(self) -> None:
        """Begin new episodes in all rows. The next call may have another number of them."""
        self._recurrent_state = None
        self._num_rows = 0

    def act(self, observations: Any, *, is_init: Any = None, action_mask: Any = None) -> Any:
        """Return an action for each row of the observations, clipped to its space.

        Args:
            observations: With a leading dimension for the envs, also if there is only one.
            is_init: Which rows begin an episode, and so have their state zeroed. By default all at the first call,
                and none after it.
            action_mask: As `infos["action_mask"]`, for an env that gives its mask there. A row that allows nothing
                gets an arbitrary action: it may be an episode's last, for which a vector env takes one and ignores it.

        Raises:
            ValueError: An argument does not fit the specs, or the policy's action does not.
        """
        layout = self._layout
        arrays = observation_arrays(layout, observations)
        num_rows = len(next(iter(arrays.values())))
        arrays |= mask_arrays(layout, observations, action_mask, num_rows)
        arrays[IS_INIT] = self._is_init_column(is_init, num_rows)
        for leaf in layout.action:
            arrays[leaf.key] = np.zeros((num_rows, *leaf.shape), leaf.env_dtype)

        if num_rows != self._num_rows:
            if self._recurrent_state and not arrays[IS_INIT].all():
                raise ValueError(f"the policy's state is of {self._num_rows} rows, not {num_rows}. Call reset() first.")
            self._recurrent_state = None
            self._num_rows = num_rows
        with self._rng_scope:
            self._write_actions(arrays)

        actions = [tuple(arrays[leaf.key]) if leaf.kind == "text" else arrays[leaf.key] for leaf in layout.action]
        return join_leaves(layout.specs.action_space, layout.action, actions)

    def _is_init_column(self, is_init: Any, num_rows: int) -> Array:
        if is_init is None:
            is_first_call = self._num_rows == 0
            return np.full((num_rows, 1), is_first_call)
        column = np.asarray(is_init).astype(bool).reshape(-1, 1)
        if len(column) != num_rows:
            raise ValueError(f"is_init has {len(column)} entries, but the observations have {num_rows} rows")
        return column

    def _write_actions(self, arrays: Arrays) -> None:
        num_rows = self._num_rows
        if self._recurrent_state is None:
            self._recurrent_state = initial_state(self._policy, num_rows, self._device)
        random_actions = None
        if self._policy is None:
            random_actions = RandomActions(self._layout, self._action_rng, slice(0, num_rows), num_rows)

        staging = staging_for(self._layout, arrays, self._device)
        forward = select_forward(self._policy, self._layout, self._exploration)
        with forward.acting() as policy_fn:
            inference = Inference(forward, policy_fn, staging, self._recurrent_state, random_actions)
            decision = inference.decide()
            forward.check(decision.values)
            staging.write_actions(decision.values)
            inference.commit(decision)
        self._recurrent_state = inference.recurrent_state()

    def as_module(self) -> Any:
        """Return a torch module that acts as a greedy runner does, and holds no state. `export_policy` writes this.

        It maps `(observation, [action_mask], *state)` to the action, or to `(action, *state)`, all as tensors. Its
        `input_names` and `output_names` list them flatly.
        """
        if self._policy is None:
            raise ValueError("this runner has no policy")
        # One step shows any recurrent state that the policy does not declare.
        probe: PolicyRunner = PolicyRunner(self._policy, self._layout.specs, seed=0)
        observations, mask = sample_observations(self._layout, 2, np.random.default_rng(0))
        probe.act(observations, action_mask=mask)
        assert probe._recurrent_state is not None
        return ExportablePolicy(self._policy, self._layout, probe._recurrent_state)
