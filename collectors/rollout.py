"""The one loop that alternates a policy and some envs."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from ..common.arguments import whole_number
from ..common.seeds import SeedPurpose, draw_seed, seed_sequence
from ..specs import EnvRecipe, EnvSource
from ..specs.env_specs import leaves_of
from ..specs.live_envs import is_torchrl
from .batches.carry_over import CarryOver
from .batches.joining import join_envs
from .batches.layout import IS_INIT, NEEDS_RESET, Arrays
from .batches.segment import Segment, complete
from .batches.tensordicts import to_tensordict
from .env_groups.group import SAME_STEP
from .env_groups.shard import EnvShard, Seeding
from .inference.random_actions import RandomActions
from .inference.staging import check_device, device_of
from .lanes import Lane, advance
from .parallel.shared_envs import SharedEnvs
from .parallel.worker_options import WorkerOptions
from .sampler import Sampler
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

    _envs: SharedEnvs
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
        self._surplus: CarryOver | None = None
        if device is None:
            device = device_of(policy) or (envs.device if is_torchrl(envs) else None) or "cpu"
        own = envs._idle() if isinstance(envs, VectorEnv) else _borrow(envs, seed)
        super().__init__(own, policy, seed, device, exploration_type)
        self._lanes = [Lane(own, own.slots, self._runner)]
        self._ragged = SAME_STEP not in own.descriptions[0].modes
        self._out: Arrays = {}  # where a worker wants the rows
        self._unfinished = False  # whether the lanes hold rows of a batch

    def choose_actions(self, data: TensorDictBase) -> TensorDictBase:
        """Write a step's actions to `data`, which has a row for each env: its observation, `is_init` and any state.

        By default the policy does, or actions are random. All that is written goes into the batch, and what is written
        under `next` is state: it comes back at the following step, and a reset zeroes it.
        """
        if self.policy is not None:
            return data if (result := self.policy(data)) is None else result
        actions = to_tensordict(self._random(self._envs.arrays)[0], data.shape, leaves_of(self.specs).groups)
        return data.update(actions.to(self._runner._device))

    def get_extra_state(self) -> Any:
        """Return what a subclass needs saved with a `state_dict`: plain data, arrays and tensors."""
        return None

    def set_extra_state(self, state: Any) -> None:
        """Go on from `get_extra_state()`."""

    def _halve(self) -> None:
        envs, middle = self._envs, len(self._envs.slots) // 2
        if not middle:
            raise ValueError("inference='halves' needs envs in at least 2 workers. Use 'central'.")
        self._lanes = [Lane(envs, slots, self._runner) for slots in (envs.slots[:middle], envs.slots[middle:])]

    def _fill(self, steps: int) -> Segment:
        envs, runner, share, lanes = self._envs, self._runner, self._envs.share, self._lanes
        function = None if type(self).choose_actions is Rollout.choose_actions else self.choose_actions
        envs.set_mode(SAME_STEP)
        if runner.policy is not self._placed:
            check_device(runner.policy, runner._device)
            self._placed = runner.policy
        random = self._frames < self._random_frames or (runner.policy is None and function is None)
        with envs.running(), contextlib.ExitStack() as stack:
            for lane in lanes:
                if random or runner.policy is None:
                    generator = np.random.default_rng(seed_sequence(self._seed, SeedPurpose.ACTIONS, self._frames))
                    span = slice(lane.first, lane.first + lane.size)
                    self._random = RandomActions(envs.layout, generator, span, share.total)
                own = runner if len(lanes) == 1 else runner._part(lane.span, len(share))
                lane.open(own, steps, self._ragged, self._out)
                stack.enter_context(own._acting(lane.size, self._random if random else None, function))
            if self._ragged:
                self._surplus = self._surplus or CarryOver(len(share), share.first)
            missing, self._unfinished = steps, True
            while missing > 0:
                advance(lanes, missing)
                missing = 0 if self._surplus is None else self._surplus.missing(self._skipped(), steps)
        return self._finish(steps)

    def _skipped(self) -> Any:
        return np.concatenate([lane.rows.out[NEEDS_RESET][:, : len(lane.rows)] for lane in self._lanes])

    def _partial_rows(self) -> int:
        """How many `_finish` would give, after an env has failed."""
        return len(self._lanes[0].rows) if self._unfinished and len(self._lanes) == 1 and not self._ragged else 0

    def _finish(self, steps: int) -> Segment:
        """The rows so far, which fall short of `steps` only if an env has failed."""
        lanes, share, self._unfinished = self._lanes, self._envs.share, False
        parts, ended = [lane.rows.values() for lane in lanes], [each for lane in lanes for each in lane.rows.ended]
        for lane, part in zip(lanes, parts, strict=True):
            lane.runner._finish(part)
            del lane.rows
        values = parts[0]
        if len(lanes) > 1:
            values, self._runner._state = join_envs(parts), join_envs([lane.runner._state or {} for lane in lanes])
            ended.sort(key=lambda episode: episode[0])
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


def _borrow(envs: Any, seed: int) -> SharedEnvs:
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
    return SharedEnvs(EnvShard((source,) * size, size, borrowed=True), WorkerOptions(0), Seeding(seed))
