"""Opening a stored run, for `rollspec eval`, `collect`, `watch` and `export`.

This module imports torch, so a command imports it only after it has read its arguments.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.opponents import OPPONENTS, is_checkpoint
from ..common.serializable import from_serializable
from ..common.transform_statistics import with_frozen_statistics
from ..envs.players import RANDOM
from ..specs import EnvRecipe, EnvSource, EnvSpecs
from ..training.callbacks.episode_replays import SELF
from ..training.runs.checkpoints import read_checkpoint
from ..training.runs.folder import locate
from ..training.runs.stored_policy import policy_from
from .env_argument import env_from_argument
from .jobs.targets import partial_from_config
from .play_setup import Env, PlaySetup
from .run_arguments import parse_env_attrs


class StoredRun:
    """A run folder, and the policy of one of its checkpoints.

    Args:
        run: A run folder, or the path of one of its checkpoints.
        checkpoint: `"best"`, `"latest"`, or a frame count.
    """

    def __init__(self, run: str, checkpoint: str) -> None:
        self._folder, self._checkpoint_path = locate(run, checkpoint)
        self._description = self._folder.description()
        self._checkpoint = read_checkpoint(self._checkpoint_path)
        self.policy = _load_policy(self._description, self._checkpoint)

    def specs(self) -> EnvSpecs:
        """Return the specs of the env that the run trained on."""
        return EnvSpecs.from_dict(self._description["specs"])

    def play_setup(self, args: argparse.Namespace) -> PlaySetup:
        """Return the setup of the run's own evaluations, changed by `--env`, `--set` and `--opponent`."""
        envs: list[Env]
        if args.env:
            # The run's attributes and reset options were meant for its own env.
            envs = [env_from_argument(args.env)]
            env_attrs = {}
            reset_options = None
        else:
            envs = list(self._own_envs())
            env_attrs = self._own_env_attrs()
            reset_options = from_serializable(self._description.get("reset_options"))

        env_attrs = with_frozen_statistics(env_attrs, self.policy)
        env_attrs.update(parse_env_attrs(args.set))
        if args.opponent:
            env_attrs[OPPONENTS] = [self._opponent_name(args.opponent)]
        return PlaySetup(
            envs=envs,
            policy=self.policy,
            frames=self._checkpoint["frames"],
            env_attrs=env_attrs,
            max_steps=self._description["evaluation"]["max_steps"],
            reset_options=reset_options,
        )

    def _own_envs(self) -> list[EnvSource]:
        recipes = self._description["envs"]
        if recipes is None:
            raise ValueError("this run's env was built by a function, which is not stored. Name it with --env.")
        # A stored recipe is complete. As a source it is not looked up, so a name that shadows its id adds nothing.
        return [EnvSource(EnvRecipe.from_dict(recipe)) for recipe in recipes]

    def _own_env_attrs(self) -> dict[str, Any]:
        """Return the attributes that were in force in training, with the evaluation's own over them."""
        env_attrs: dict[str, Any] = from_serializable(self._checkpoint.get("env_attrs", {}))
        evaluation_attrs = self._description["evaluation"]["env_attrs"]
        if evaluation_attrs:
            env_attrs.update(from_serializable(evaluation_attrs))
        return env_attrs

    def _opponent_name(self, opponent: str) -> str:
        """Turn the value of `--opponent` into what the env takes: `"random"`, an import path or a checkpoint's path."""
        if opponent == RANDOM or _is_import_path(opponent):
            return opponent
        if opponent == SELF:
            path = self._checkpoint_path
        elif opponent in ("best", "latest") or opponent.isdecimal():
            path = self._folder.checkpoints.find(opponent)
        else:
            _, path = locate(opponent, "best")
        return str(path.resolve())


def _is_import_path(text: str) -> bool:
    """A name such as `runs.old` has the form of one too, so a file or folder of that name goes first."""
    has_form = re.fullmatch(r"\w+([.:]\w+)+", text) is not None
    return has_form and not is_checkpoint(text) and not Path(text).exists()


def _load_policy(description: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> Any:
    """Unlike `load_policy`, this can also use the config of a run that `rollspec train` made."""
    config = description["config"] if isinstance(description["config"], dict) else {}
    sys.path += config.get("python_path", [])  # The run's envs and policy may be beside the user's configs.
    factory = None
    if description["policy"] is None and "policy" in config:
        # A factory whose arguments are not plain data, such as a network, is described only by the config.
        factory = partial_from_config(config["policy"], "policy")
    return policy_from(description, checkpoint, factory)
