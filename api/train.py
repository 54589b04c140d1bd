"""`rollspec.train`: one job of the command, from Python."""

from __future__ import annotations

import functools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

from ..cli.jobs.job import Job, job_scope, plan_job
from ..cli.jobs.torchrun import follow, is_follower, lead, leading
from ..cli.jobs.train_config import AUTO
from ..common.arguments import check_is_list
from ..common.callables import name_of
from ..common.runs import check_is_run
from .composing import composed_config
from .settings import Settings

_ENV_KEY = re.compile(r"env(\.\d+)?")  # One env, or one of a list.


def train(
    env: Any = None,
    algo: Any = None,
    folder: str | os.PathLike[str] | None = None,
    *,
    experiment: str | None = None,
    total_frames: int | None = None,
    seed: int | EllipsisType | None = ...,
    resume: bool | Literal["auto"] = False,
    callbacks: Sequence[Any] = (),
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train as `rollspec train` does, write a run folder, and return the summary. `rollspec.load` opens the folder.

    Whatever is not given comes from the experiment, so the same settings give the same weights as on the command line.
    Ctrl-C writes a checkpoint after the current batch, and then raises `KeyboardInterrupt`. Under `torchrun`, all ranks
    train one run, with rank 0's settings, and each returns the summary.

    Args:
        env: A gymnasium id, a registered name, an `EnvRecipe`, a class or function that builds the env, or a list of
            those with one for each env.
        algo: A name such as `"ppo"` or `"sac"`, an experiment's name, or an algorithm's class or a partial of one. A
            built-in class and its subclasses start from that algorithm's preset, which brings its policy.
        folder: The run folder. By default a new one under `runs/`.
        experiment: The preset to start from, such as `"ppo_halfcheetah"`. By default `"ppo_cartpole"`.
        total_frames: How many to train on.
        seed: By default 0. None draws one.
        resume: With `"auto"`, go on if the folder has a run, and else begin one. With True it must have one, and a call
            that names no env, algo or experiment takes all settings from that run.
        callbacks: Objects with any of the hooks of `rollspec.training.Callback`.
        overrides: Any config keys, such as `{"algo.lr": 3e-4}`. A value may be a Python object, such as a class for
            `"policy.encoder"` or a factory for `"policy"`.

    Raises:
        ValueError: A setting is wrong, or the folder holds a run and `resume` is False.
    """
    path = None if folder is None else Path(folder)
    _check_resume(resume, path)
    check_is_list("callbacks", callbacks)
    from_stored_run = resume is True and env is None and algo is None and experiment is None

    settings = Settings()
    arguments = {"experiment": experiment, "env": env, "algo": algo, "total_frames": total_frames}
    for key, value in arguments.items():
        if value is not None:
            settings.set(key, value)
    if seed is not ...:
        settings.set("seed", seed)
    if resume and not from_stored_run:
        settings.set("resume", AUTO)
    for key, value in _as_mapping(overrides).items():
        settings.set(key, value)

    if is_follower():
        [result] = follow(settings.objects, callbacks, check=functools.partial(_warn_if_overruled, path, seed))
        return result.summary

    _warn_of_objects_not_stored(settings)
    with leading(), job_scope():
        with composed_config(settings, path, from_stored_run) as config:
            job = plan_job(config, settings.objects, callbacks)
        return lead(job, how_to_resume=f'train again, with folder={str(job.folder)!r} and resume="auto"').summary


def _warn_if_overruled(folder: Path | None, seed: object, job: Job) -> None:
    """A script that gives each rank its own seed or folder may be meant to make a run on each."""
    has_other_folder = folder is not None and folder.resolve() != job.folder.resolve()
    has_other_seed = isinstance(seed, int) and seed != job.config["seed"]
    if has_other_folder or has_other_seed:
        warnings.warn(
            f"under torchrun all ranks train one run, with rank 0's folder {job.folder} and seed {job.config['seed']}, "
            "and not with this rank's",
            stacklevel=4,
        )


def _warn_of_objects_not_stored(settings: Settings) -> None:
    """`training.train` says the same of the classes and functions in a policy."""
    for key, value in settings.objects.items():
        if _ENV_KEY.fullmatch(key):
            message = (
                f"another process cannot import the env {name_of(value)}, and will have to be given it to evaluate "
                "this run. To avoid that, define the env at the top level of a module."
            )
        elif key.startswith("policy.") and not callable(value):
            message = f"another process cannot import {key}, which is an object. So rollspec.load will need factory=."
        else:
            continue
        warnings.warn(message, stacklevel=3)


def _check_resume(resume: object, folder: Path | None) -> None:
    if not isinstance(resume, bool) and resume != AUTO:
        raise ValueError(f'resume must be True, False or "auto", not {resume!r}. Name the run with folder=.')
    if not resume:
        return
    if folder is None:
        raise ValueError("resume needs a folder, in which to look for the run")
    if resume is True and not is_follower():  # Another host may not see the folder.
        check_is_run(folder)


def _as_mapping(overrides: object) -> Mapping[str, Any]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping):
        raise TypeError(f'overrides is a dict, such as {{"algo.lr": 3e-4}}, not a {type(overrides).__name__}')
    return overrides
