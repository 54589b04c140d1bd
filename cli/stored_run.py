"""Opening a stored run, for `rollspec.load` and the commands `eval`, `collect`, `watch` and `export`.

This module imports torch, so a command imports it only after it has read its arguments.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.opponents import OPPONENTS, is_checkpoint
from ..common.serializable import from_serializable
from ..common.transform_statistics import with_frozen_statistics
from ..envs.players import RANDOM
from ..specs import EnvRecipe, EnvSource, EnvSpecs, SpecRegistry
from ..training.callbacks.episode_replays import SELF
from ..training.runs.checkpoints import read_checkpoint
from ..training.runs.folder import locate
from ..training.runs.policy_source import PolicyFactory
from ..training.runs.stored_policy import policy_from
from .env_argument import env_from_argument
from .jobs.python_objects import NO_OBJECTS, is_placeholder, with_objects
from .jobs.targets import partial_from_config
from .play_setup import Env, PlaySetup
from .run_arguments import parse_env_attrs


class StoredRun:
    """A run folder, and the policy of one of its checkpoints.

    Args:
        run: A run folder, or the path of one of its checkpoints.
        checkpoint: `"best"`, `"latest"`, or a frame count.
        factory: Builds the policy, in place of the one that the run names.

    Attributes:
        frames: For how many the policy has been trained.
    """

    def __init__(self, run: str, checkpoint: str | int, factory: PolicyFactory | None = None) -> None:
        self.folder, self._checkpoint_path = locate(run, checkpoint)
        self._description = self.folder.description()
        self._checkpoint = read_checkpoint(self._checkpoint_path)
        self.frames = self._checkpoint["frames"]

        config = self._description["config"]
        self._config: Mapping[str, Any] = config if isinstance(config, dict) else {}
        # The run's envs and policy may be beside the user's configs.
        sys.path += [folder for folder in self._config.get("python_path", []) if folder not in sys.path]
        if factory is None and self._description["policy"] is None and "policy" in self._config:
            # A factory whose arguments are not plain data, such as a network, is described only by the config.
            factory = partial_from_config(self._config["policy"], "policy")
        self.policy = policy_from(self._description, self._checkpoint, factory)

    def specs(self) -> EnvSpecs:
        """Return the specs of the env that the run trained on."""
        return EnvSpecs.from_dict(self._description["specs"])

    def play_setup(self, args: argparse.Namespace) -> PlaySetup:
        """Return the setup of the run's own evaluations, changed by `--env`, `--set` and `--opponent`."""
        env = env_from_argument(args.env) if args.env else None
        env_attrs = parse_env_attrs(args.set)
        if args.opponent:
            env_attrs[OPPONENTS] = [self._opponent_name(args.opponent)]
        return self.setup_on(env, env_attrs)

    def setup_on(self, env: Env | list[Env] | None, changed_attrs: Mapping[str, Any]) -> PlaySetup:
        """Return the setup of the run's own evaluations. With None, it is on the env that those were on."""
        evaluation = self._description["evaluation"]
        envs: list[Env]
        if env is not None:
            # The run's attributes and reset options were meant for its own env.
            envs = env if isinstance(env, list) else [env]
            env_attrs = {}
            reset_options = None
        elif isinstance(evaluation.get("env"), list):
            envs = list(self._evaluation_envs())
            env_attrs = self._evaluation_attrs()
            reset_options = None
        else:
            envs = list(self._own_envs())
            env_attrs = self._own_env_attrs()
            reset_options = from_serializable(self._description.get("reset_options"))

        env_attrs = with_frozen_statistics(env_attrs, self.policy)
        env_attrs.update(changed_attrs)
        return PlaySetup(
            envs=envs,
            policy=self.policy,
            frames=self.frames,
            env_attrs=env_attrs,
            max_steps=evaluation["max_steps"],
            reset_options=reset_options,
            is_batched=env is None and evaluation.get("batched", False),
        )

    def _own_envs(self) -> list[EnvSource]:
        recipes = self._description["envs"]
        if recipes is None:
            return [self._env_from_python(self._config.get("env"))]
        # A stored recipe is complete. As a source it is not looked up, so a name that shadows its id adds nothing.
        return [EnvSource(EnvRecipe.from_dict(recipe)) for recipe in recipes]

    def _evaluation_envs(self) -> list[EnvSource]:
        """Return those that the run's `eval.env` named."""
        stored = self._description["evaluation"]["env"]
        if any("function" in env for env in stored):
            return [self._env_from_python(self._config.get("eval", {}).get("env"))]
        return [EnvSource(EnvRecipe.from_dict(recipe)) for recipe in stored]

    def _env_from_python(self, env: object) -> EnvSource:
        """A class that a script or a notebook has defined can still be found in that script or notebook."""
        if is_placeholder(env):
            with contextlib.suppress(ValueError):
                return SpecRegistry().resolve(with_objects(env, NO_OBJECTS))
        raise ValueError(
            "this run's env was built by a function, which is not stored. Name it with --env, or in Python with env=."
        )

    def _own_env_attrs(self) -> dict[str, Any]:
        """Return the attributes that were in force in training, with the evaluation's own over them."""
        env_attrs: dict[str, Any] = from_serializable(self._checkpoint.get("env_attrs", {}))
        return env_attrs | self._evaluation_attrs()

    def _evaluation_attrs(self) -> dict[str, Any]:
        stored = self._description["evaluation"]["env_attrs"]
        return dict(from_serializable(stored)) if stored else {}

    def _opponent_name(self, opponent: str) -> str:
        """Turn the value of `--opponent` into what the env takes: `"random"`, an import path or a checkpoint's path."""
        if opponent == RANDOM or _is_import_path(opponent):
            return opponent
        if opponent == SELF:
            path = self._checkpoint_path
        elif opponent in ("best", "latest") or opponent.isdecimal():
            path = self.folder.checkpoints.find(opponent)
        else:
            _, path = locate(opponent, "best")
        return str(path.resolve())


def _is_import_path(text: str) -> bool:
    """A name such as `runs.old` has the form of one too, so a file or folder of that name goes first."""
    has_form = re.fullmatch(r"\w+([.:]\w+)+", text) is not None
    return has_form and not is_checkpoint(text) and not Path(text).exists()
