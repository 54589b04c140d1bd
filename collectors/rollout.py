"""The one loop that alternates a policy and some envs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from ..common.arguments import whole_number
from ..common.keys import Values
from ..common.seeds import Use, draw_seed, sequence
from ..specs import EnvRecipe, EnvSource
from ..specs.describe import is_torchrl
from .acting.random_actions import RandomActions, mask_checker
from .acting.staging import check_device, device_of, staging_for
from .batches.assembly import Segment, complete, to_tensordict
from .batches.layout import IS_INIT, OVER, Arrays
from .batches.rows import Rows
from .batches.surplus import Surplus
from .sampler import Sampler
from .stepping.arrays import ArrayEnvs
from .stepping.group import SAME_STEP
from .stepping.share import Seeding, Share
from .stepping.workers import Workers
from .vector_env import VectorEnv

if TYPE_CHECKING:
    from tensordict import TensorDictBase


class Rollout(Sampler):
    """Collects batches of real transitions, as a collector does, from envs that you hold.

    A subclass may override `choose_actions`, `collect`, and `get_extra_state` with `set_extra_state`.

    Args:
        envs: A rollspec `VectorEnv`, any gymnasium vector env, or a TorchRL env, batched or not. They are reset
            now, and stay yours to close.
        policy: A TensorDict module. With None, actions are seeded random samples.
        seed: Fixes the envs and the sampled actions. None draws one.
        device: Where the policy runs and the batch is built. By default the policy's, or a TorchRL env's.
        exploration_type: TorchRL's, or its name.
    """

    _envs: ArrayEnvs
    _placed: Any = None  # the last policy that was found to be on the right device

    def __init__(
        self,
        envs: Any,
        policy: Any = None,
        *,
        seed: int | None = None,
        device: str | torch.device | None = None,
        exploration_type: Any = "random",
    ) -> None:
        seed = draw_seed() if seed is None else whole_number("seed", seed, 0)
        self.envs = envs
        self._surplus: Surplus | None = None
        if device is None:
            device = device_of(policy) or (envs.device if is_torchrl(envs) else None) or "cpu"
        own = envs._idle() if isinstance(envs, VectorEnv) else _borrow(envs, seed)
        super().__init__(own, policy, seed, device, exploration_type)
        layout, arrays, share = own.layout, own.arrays, own.share
        resident = own.local_group.adapter.resident if share.borrowed and share.sources[0].recipe.batched else None
        self._staging = staging_for(layout, arrays, self._runner._device, resident)
        self._writers = self._runner._writers(arrays, share.first)
        self._check_masks = mask_checker(layout, arrays, share.first)
        self._ragged = SAME_STEP not in own.descriptions[0].modes
        self._out: Arrays = {}  # where a worker wants the rows
        self._rows: Rows | None = None

    def choose_actions(self, data: TensorDictBase) -> TensorDictBase:
        """Write a step's actions to `data`, which has a row for each env: its observation, `is_init` and any state.

        By default the policy does, or actions are random. All that is written goes into the batch, and what is written
        under `next` is state: it comes back at the following step, and a reset zeroes it.
        """
        if self.policy is not None:
            return data if (result := self.policy(data)) is None else result
        actions = to_tensordict(self._random(self._envs.arrays)[0], data.shape, groups=self.specs._groups)
        return data.update(actions.to(self._runner._device))

    def get_extra_state(self) -> Any:
        """Return what a subclass needs saved with a `state_dict`: plain data, arrays and tensors."""
        return None

    def set_extra_state(self, state: Any) -> None:
        """Go on from `get_extra_state()`."""

    def _fill(self, steps: int) -> Segment:
        envs, runner, share = self._envs, self._runner, self._envs.share
        size, overridden = len(share), type(self).choose_actions is not Rollout.choose_actions
        envs.set_mode(SAME_STEP)
        self._staging.forget()
        if runner.policy is not self._placed:
            check_device(runner.policy, runner._device)
            self._placed = runner.policy
        random = self._frames < self._random_frames or (runner.policy is None and not overridden)
        if random or runner.policy is None:
            generator = np.random.default_rng(sequence(self._seed, Use.ACTIONS, self._frames))
            self._random = RandomActions(envs.layout, generator, slice(share.first, share.first + size), share.total)
        rows = self._rows = self._new_rows(steps)
        function = self.choose_actions if overridden else None
        with envs.running(), runner._acting(size, self._random if random else None, function):
            if self._ragged:
                self._surplus = self._surplus or Surplus(size, share.first)
            missing = steps
            while missing > 0:
                for _ in range(missing):
                    self._step(rows)
                missing = 0 if self._surplus is None else self._surplus.missing(rows.out[OVER][:, : len(rows)], steps)
        return self._finish(steps)

    def _new_rows(self, steps: int) -> Rows:
        layout, arrays, kept = self._envs.layout, self._envs.arrays, self._staging.kept
        before, after = ([key for key in fields if key not in kept] for fields in (layout.before, layout.after))
        # Ragged envs spend at worst every other step on a reset.
        given, shape = ({}, (len(arrays[OVER]), 2 * steps)) if self._ragged else (self._out, (len(arrays[OVER]), steps))
        out = {
            key: given[key] if given else np.empty((*shape, *layout.row[key].shape), layout.row[key].dtype)
            for key in (*before, *after)
        }
        if self._ragged:
            out[OVER] = np.empty(shape, bool)
        return Rows(arrays, out, [*before, OVER] if self._ragged else before, after)

    def _step(self, rows: Rows) -> None:
        envs, staging = self._envs, self._staging
        rows.begin()
        inputs, values = self._decide()
        self._runner._send(values, self._writers, staging.fetch)
        ended, lost = envs.step()
        while lost:  # their worker was replaced: begin this row again, for them alone
            rows.begin_again(own := [index - envs.share.first for index in lost], self.specs.groups)
            inputs, values = (
                _patched(old, new, own) for old, new in zip((inputs, values), self._decide(), strict=True)
            )
            self._runner._send(values, self._writers, staging.fetch)
            more, lost = envs.step(envs.slots_of(lost))
            ended += more
        self._runner._carry(values)
        if staging.kept:
            values = {key: inputs[key] for key in staging.kept if key in inputs} | staging.following() | values
        rows.end(values | envs.picked() if envs.share.info_keys else values, ended)

    def _decide(self) -> tuple[Values, Values]:
        if self._check_masks is not None:
            self._check_masks()
        inputs = self._staging.inputs()
        return inputs, self._runner._decide(inputs, self._envs.arrays)

    def _finish(self, steps: int) -> Segment:
        """The rows so far, which fall short of `steps` only if an env has failed."""
        rows, self._rows, share = self._rows, None, self._envs.share
        assert rows is not None
        values, ended = rows.values(), rows.ended
        self._runner._finish(values)
        if self._surplus is not None:
            values, ended, cut = self._surplus.take(values, ended, steps)
            self._envs.arrays[IS_INIT][cut] = True
        return complete(values, ended, self._begun, share.first, share.total)

    def _discontinue(self) -> None:
        if self._surplus is not None:
            self._envs.arrays[IS_INIT][self._surplus.counts > 0] = True
            self._surplus = None

    def _extra_states(self) -> list[Any]:
        share, state = self._envs.share, self.get_extra_state()
        return [] if state is None else [(share.first, len(share), state)]

    def _load_extra_states(self, states: list[Any]) -> None:
        for first, size, state in states:
            if (first, size) == (self._envs.share.first, len(self._envs.share)):
                self.set_extra_state(state)


def _borrow(envs: Any, seed: int) -> ArrayEnvs:
    if isinstance(envs, gym.vector.VectorEnv):
        size, batched = envs.num_envs, True
    elif is_torchrl(envs):
        size, batched = envs.batch_size.numel(), bool(envs.batch_size) or getattr(envs.device, "type", "cpu") != "cpu"
    else:
        raise TypeError(
            f"a Rollout takes a vector env or a TorchRL env, not {envs!r}. For an id, a recipe or a function that "
            "builds an env, give it VectorEnv(env, num_envs)."
        )
    source = EnvSource(EnvRecipe(type(envs).__name__, batched=batched), lambda: envs)
    return ArrayEnvs(Share((source,) * size, size, borrowed=True), Workers(0), Seeding(seed))


def _patched(values: Values, others: Values, rows: list[int]) -> Values:
    patched = {key: value.copy() if isinstance(value, np.ndarray) else value.clone() for key, value in values.items()}
    for key, value in patched.items():
        value[rows] = others[key][rows]
    return patched
