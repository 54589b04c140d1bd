"""Takes the steps of an evaluation. Its caller says which episode each env plays, and resets the envs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.keys import Values
from ...common.seeds import SeedPurpose, seed_sequence
from ...policies.interface import ActingNetwork, PolicyFn
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ..batches.masks import check_some_action_is_legal, find_masked_actions
from ..batches.segment import FinishedEpisode
from ..inference.devices import resolve_device
from ..inference.forward import select_forward
from ..inference.inference import Inference
from ..inference.preparing import prepare_policy
from ..inference.random_actions import RandomActions
from ..inference.recurrent_state import initial_state
from ..inference.staging import staging_for
from ..parallel.shared_envs import SharedEnvs, StepResult
from .episode_plan import EpisodePlan
from .trajectories import Trajectory, TrajectoryKeeper

OnTrajectory = Callable[[Trajectory], None]


class PlayedEpisodes(NamedTuple):
    episodes: list[FinishedEpisode]  # In the order of the plan's seeds.
    specs: EnvSpecs
    modules: set[str]  # Those that the envs come from.


class Player:
    """Acts for some bound envs. Call `start` inside `forward.acting()`, and then `step`.

    Attributes:
        forward: How the policy is called.
        keeper: With `on_trajectory`, it copies each step. The caller ends that with `keeper.end_step`.
    """

    def __init__(
        self, envs: SharedEnvs, plan: EpisodePlan, policy: Any, greedy: bool, on_trajectory: OnTrajectory | None
    ) -> None:
        layout = envs.workers.layout
        device = resolve_device(None, policy)
        if policy is not None:
            prepare_policy(policy, layout, device, plan.seed)
        self._num_envs = len(envs.workers.all_envs)

        self._envs = envs
        self._policy = policy
        self._masks = find_masked_actions(layout)
        self._staging = staging_for(layout, envs.arrays, device, 0, envs.workers.metadata[0].on_device)
        self.forward = select_forward(policy, layout, "DETERMINISTIC" if greedy else "RANDOM")
        rng = np.random.default_rng(seed_sequence(plan.seed, SeedPurpose.ACTIONS))
        self._random_actions = RandomActions(layout, rng, slice(0, self._num_envs), self._num_envs)
        self._random_keys = [
            (group, *leaf.key)
            for group in plan.random_groups
            for leaf in leaves_of(layout.specs.of_agent(group)).action
        ]
        self.keeper = None
        if on_trajectory is not None:
            self.keeper = TrajectoryKeeper(layout, envs.arrays, self.forward, on_trajectory)

    def start(self, policy_fn: PolicyFn) -> Inference:
        recurrent: Values = {}
        if not isinstance(self._policy, ActingNetwork):  # That declares no state, and looking would import TorchRL.
            recurrent = initial_state(self._policy, self._num_envs, self._staging.device)
        random_actions = self._random_actions if self._policy is None else None
        return Inference(self.forward, policy_fn, self._staging, recurrent, random_actions)

    def step(self, inference: Inference, idle_envs: Sequence[int] = ()) -> StepResult:
        """The idle envs stand still, and so need no legal action."""
        envs = self._envs
        if self._masks:
            check_some_action_is_legal(self._masks, envs.workers.layout, envs.arrays, 0, idle_envs)
        decision = inference.decide()
        inference.commit(decision)
        self.forward.check(decision.values)
        values = self._with_random_groups(decision.values)
        self._staging.write_actions(values)
        if self.keeper is not None:
            self.keeper.begin_step(values)
        return envs.step(envs.workers.indices)

    def _with_random_groups(self, values: Values) -> Values:
        if not self._random_keys:
            return values
        actions = self._random_actions.draw(self._envs.arrays).actions
        return values | {key: actions[key] for key in self._random_keys}
