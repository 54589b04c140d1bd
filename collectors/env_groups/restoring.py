"""Brings one env back to where it was saved, by playing its episode again. `SerialEnvGroup.restore` calls this."""

from __future__ import annotations

from collections import defaultdict

from gymnasium.utils.env_checker import data_equivalence

from ..batches.actions import split_actions
from ..processes.heartbeat import Heartbeat
from .attributes import EnvCommand, apply_command
from .phases import Phase
from .saved_envs import BEFORE_RESET, RNG_OUTCOME, SavedEnv, commands_of, outcome_of
from .seeded_env import SeededEnv
from .shard import EnvShard
from .step_writer import StepWriter


def play_saved_episode(
    saved: SavedEnv, env: SeededEnv, row: int, shard: EnvShard, writer: StepWriter, heartbeat: Heartbeat
) -> str | None:
    """The env must be new, and have been reset once. Return the reason if it does not arrive where it was."""
    if "lost" in saved:
        return saved["lost"]
    try:
        return _EpisodePlayer(saved, env, row, shard, writer, heartbeat).play()
    except Exception as error:
        # The saved actions may be illegal in an env that has gone another way.
        return f"replaying its episode raised {error!r}"


class _EpisodePlayer:
    def __init__(
        self, saved: SavedEnv, env: SeededEnv, row: int, shard: EnvShard, writer: StepWriter, heartbeat: Heartbeat
    ) -> None:
        self._saved = saved
        self._env = env
        self._row = row
        self._shard = shard
        self._writer = writer
        self._heartbeat = heartbeat
        self._commands: defaultdict[int, list[EnvCommand]] = defaultdict(list)
        for step, command in commands_of(saved):
            self._commands[step].append(command)

    def play(self) -> str | None:
        saved = self._saved
        has_ended = saved.get("over", False)
        self._begin_episode()
        actions = split_actions(self._writer.layout, saved["actions"])
        for step in range(saved["steps"]):
            self._apply_commands(step)
            should_end = has_ended and step == saved["steps"] - 1
            if not self._step(actions[step], should_end):
                return f"replaying its episode gave another end, at step {step + 1}"
        self._apply_commands(saved["steps"])
        if has_ended:
            self._writer.await_reset([self._row])
        return self._compare_outcome()

    def _begin_episode(self) -> None:
        saved = self._saved
        if self._env.seed != saved["seed"]:
            self._heartbeat.begin(Phase.RESET, self._row)
            observation, info = self._env.reset(saved["seed"], self._shard.options_for_reset(None))
            self._writer.write_reset(self._row, observation, info)
        self._apply_commands(BEFORE_RESET)

        # Where none of these holds, the reset that the env has just had is the episode's own.
        options = saved.get("options")
        if saved["episodes"] or self._commands[BEFORE_RESET] or options is not None:
            self._heartbeat.begin(Phase.RESET, self._row)
            options = self._shard.options_for_reset(options)
            observation, info = self._env.reset_as_before(saved["origin"], saved["episodes"], options)
            self._writer.write_reset(self._row, observation, info)

    def _apply_commands(self, step: int) -> None:
        self._heartbeat.begin(Phase.STEP, self._row)
        for command in self._commands.get(step, ()):
            apply_command(self._env.env, command)

    def _step(self, action: object, should_end: bool) -> bool:
        """Return whether the episode has ended, or gone on, as it should."""
        result = self._env.adapter.step(action)
        observation, _, terminated, truncated, info = self._writer.write_any_reward(self._row, result)
        if bool(terminated or truncated) != should_end:
            return False
        self._writer.write_current(self._row, observation)
        self._writer.masks.write_current(self._row, observation, info, final=should_end)
        self._writer.add_replayed_step(self._row)
        return True

    def _compare_outcome(self) -> str | None:
        found = outcome_of(self._writer.layout, self._writer.arrays, self._row)
        found[RNG_OUTCOME] = self._env.generators.get_state()
        for name, expected in self._saved["outcome"].items():
            if not data_equivalence(found[name], expected, exact=True):
                return f"replaying its episode gave another {name}"
        return None
