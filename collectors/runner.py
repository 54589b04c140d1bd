"""A policy as a function of arrays, which carries its recurrent state from one call to the next."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..common.arguments import whole_number
from ..common.cuda_graphs import GraphedPolicy
from ..common.global_rng import RngScope
from ..common.keys import Key, Values
from ..common.seeds import SeedPurpose, derive_seed, draw_seed, seed_sequence
from ..policies.interface import BuiltInPolicy
from ..specs import EnvSpecs
from ..specs.leaves import Array
from .batches.actions import ActionWriter
from .batches.layout import IS_INIT, Arrays, Layout
from .batches.masks import mask_arrays
from .batches.nesting import join_leaves
from .batches.observations import observation_arrays
from .inference.exportable import ExportablePolicy, sample
from .inference.forward import Call, CopySettings, calling, check_policy, exploration_name, overrule, plain_module
from .inference.random_actions import RandomActions
from .inference.recurrent_state import initial_state, materialize, state_keys, zero_state
from .inference.staging import device_of, to_host, torch_device


class PolicyRunner:
    """Takes batched observations as a vector env gives them, and returns actions as it takes them.

    Each call uses the policy as it is then: its weights, its attributes and its `eval()` mode.

    Args:
        policy: Any that a collector takes. None gives random legal actions.
        specs: The env's.
        seed: Gives the runner random streams of its own. With None, the policy draws from the global ones.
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
        self._layout, self._exploration = Layout(specs), exploration_name(exploration_type)
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._streams = (
            contextlib.nullcontext() if seed is None else RngScope(derive_seed(int(seed), SeedPurpose.GLOBALS, 0, 0))
        )
        self._rng = np.random.default_rng(
            seed_sequence(draw_seed() if seed is None else int(seed), SeedPurpose.ACTIONS)
        )
        self._device = torch_device(device_of(policy) or "cpu" if device is None else device)
        self._policy: Any = None
        self._state: Values | None = None  # None until the number of rows is known
        self._size = 0
        self._copy: CopySettings | None = None  # if the policy is a copy of another process's
        self._graphs: GraphedPolicy | None = None  # if the policy is to run as a CUDA graph
        if policy is not None:
            self.policy = policy

    @property
    def policy(self) -> Any:
        """Setting another starts its recurrent state at zero."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not None:
            check_policy(policy)
            if isinstance(policy, BuiltInPolicy):  # only a built-in policy knows the specs that it was built for
                policy.check_specs(self._layout.specs)
            if self._device.type != "cpu" and isinstance(policy, torch.nn.Module):
                policy.to(self._device)
            with (
                contextlib.nullcontext()
                if self._seed is None
                else RngScope(derive_seed(self._seed, SeedPurpose.FACTORY))
            ):
                materialize(policy, self._layout, self._device)
        if policy is not self._policy and (self._policy is not None or not self._state):  # which was loaded for it
            self._state = None
        self._policy = policy

    def reset(self) -> None:
        """Begin new episodes in all rows. The next call may have another number of them."""
        self._state, self._size = None, 0

    def act(self, observations: Any, *, is_init: Any = None, action_mask: Any = None) -> Any:
        """Return an action for each row of the observations, clipped to its space.

        Args:
            observations: With a leading dimension for the envs, also if there is only one.
            is_init: Which rows begin an episode, and so have their state zeroed. By default all at the first call,
                and none after it.
            action_mask: As `infos["action_mask"]`, for an env that gives its mask there.

        Raises:
            ValueError: An argument does not fit the specs, or the policy's action does not.
        """
        layout = self._layout
        arrays = observation_arrays(layout, observations)
        size = len(next(iter(arrays.values())))
        arrays |= mask_arrays(layout, observations, action_mask, size)
        flags = np.full(size, not self._size) if is_init is None else np.array(is_init, bool).ravel()
        if flags.shape != (size,):
            raise ValueError(f"is_init has {len(flags)} entries, but the observations have {size} rows")
        if size != self._size:
            if self._state and not flags.all():
                raise ValueError(f"the policy's state is of {self._size} rows, not {size}. Call reset() first.")
            self._state, self._size = None, size
        arrays[IS_INIT] = flags[:, None]
        inputs = {k: a if a.dtype == object else torch.from_numpy(a).to(self._device) for k, a in arrays.items()}
        actions = {leaf.key: np.zeros((size, *leaf.shape), leaf.env_dtype) for leaf in layout.action}
        random = RandomActions(layout, self._rng, slice(0, size), size) if self._policy is None else None
        with self._streams, self._acting(size, random):
            self._carry(values := self._decide(inputs, arrays))
            self._check(values)
            self._send(values, self._writers(actions))
        parts = (tuple(array) if array.dtype == object else array for array in actions.values())
        return join_leaves(layout.specs.action_space, layout.action, parts)

    def as_module(self) -> Any:
        """Return a torch module that acts as a greedy runner does, and holds no state. `export_policy` writes this.

        It maps `(observation, [action_mask], *state)` to the action, or to `(action, *state)`, all as tensors. Its
        `input_names` and `output_names` list them flatly.
        """
        if self._policy is None:
            raise ValueError("this runner has no policy")
        probe = PolicyRunner(self._policy, self._layout.specs, seed=0)  # a step shows any state that is not declared
        observations, mask = sample(self._layout, 2, np.random.default_rng(0))
        probe.act(observations, action_mask=mask)
        return ExportablePolicy(self._policy, self._layout, probe._state or {})

    # What follows is one step in parts, for a rollout or an evaluation, which have the envs' arrays at hand.

    def _writers(self, targets: Arrays, first: int = 0) -> dict[Key, Callable[[Array], None]]:
        return {leaf.key: ActionWriter(leaf, targets[leaf.key], first).write for leaf in self._layout.action}

    def _current_state(self, size: int) -> Values:
        if self._state is None:
            self._state = initial_state(self._policy, size, self._device)
        return self._state

    def _part(self, rows: slice, size: int) -> PolicyRunner:
        """A runner for some of the rows, with their state."""
        part = copy.copy(self)
        part._state = {key: value[rows] for key, value in self._current_state(size).items()}
        return part

    @contextlib.contextmanager
    def _acting(
        self, size: int, random: RandomActions | None, function: Any = None, wrap: Callable[[Call], Call] | None = None
    ) -> Iterator[None]:
        """`random` replaces the policy's actions, `function` is called in its place, and `wrap` goes around it."""
        policy = self._policy if function is None else function
        self._current_state(size)
        self._random, self._plain, self._call = random, plain_module(policy), None
        self._state_keys: dict[Key, Key] | None = None
        if policy is None:
            yield
            return
        with calling(policy, self._plain, self._exploration, self._layout, self._copy) as call:
            if self._graphs is not None:
                if self._plain is not None:  # whose quick form keeps noise in Python from one step to the next
                    call = functools.partial(self._plain, greedy=self._exploration not in ("RANDOM", None))
                call = self._graphs.wrap(policy, call, self._exploration)
            self._call = call if wrap is None else wrap(call)
            yield

    def _decide(self, inputs: Values, arrays: Arrays) -> Values:
        """Return the policy's state and outputs. Until `_carry`, the step can be decided again."""
        values = state = self._state or {}
        if state and arrays[IS_INIT].any():
            values = state = zero_state(state, inputs[IS_INIT])
        if self._call is not None:
            outputs = self._call(inputs | state if state else inputs)
            values = state | outputs if state else outputs
        if self._random is not None:
            values = self._randomized(dict(values), arrays)
        return values

    def _randomized(self, values: Values, arrays: Arrays) -> Values:
        """The policy, if any, has still run: its state stays true, and every batch has the same keys."""
        assert self._random is not None
        actions, log_prob = self._random(arrays)
        if self._state_keys is None:  # so that an action which does not fit is an error now, and not after the warm-up
            for key, write in self._writers({key: action.copy() for key, action in actions.items()}).items():
                write(to_host(values.get(key, actions[key])))
        for key, action in actions.items():
            like = torch.as_tensor(values[key]) if key in values and action.dtype != object else self._device
            values[key] = action if action.dtype == object else torch.from_numpy(action).to(like)
        if self._policy is not None:
            overrule(self._policy, self._plain, values, torch.from_numpy(log_prob).to(self._device))
        for group, own in self._random.by_group.items():
            if (written := values.get(key := (group, "action_log_prob"))) is not None and written.numel() == own.size:
                values[key] = torch.from_numpy(own).to(written).view_as(written)
        return values

    def _send(
        self, values: Values, writers: Mapping[Key, Callable[[Array], None]], fetch: Callable[[Any], Array] = to_host
    ) -> None:
        for key, write in writers.items():
            if key not in values:
                wrote = [".".join(name) for name in values]
                raise ValueError(f"the policy did not write {'.'.join(key)!r}, which the env needs; it wrote {wrote}")
            write(fetch(values[key]))

    def _carry(self, values: Values) -> None:
        state = self._state or {}
        if self._state_keys is None:
            # A TorchRL env may list the policy's declared state among its observations.
            if taken := (values.keys() & self._layout.reserved_keys) - {("next", *key) for key in state}:
                raise ValueError(
                    f"the policy wrote {sorted(taken)}, where the batch has the env's data. Use other keys."
                )
            self._state_keys = state_keys(values)
            for key, source in self._state_keys.items():
                if key not in values:
                    values[key] = torch.zeros_like(values[source])  # at its very first step there is none
        if state or self._state_keys:
            self._state = {key: values.get(key, value) for key, value in state.items()}
            self._state |= {key: values[source] for key, source in self._state_keys.items()}

    def _check(self, values: Values) -> None:
        if self._plain is not None:
            self._plain.check(values)

    def _finish(self, values: Values) -> None:
        """Complete the values of many steps, after `_acting`."""
        if self._plain is not None:
            self._plain.finish(values)
        if self._state:
            self._state = {key: value.clone() for key, value in self._state.items()}  # out of inference mode
