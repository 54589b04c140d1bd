"""Finding the experiment on each env that `--baseline` names."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

from .experiments import Experiment
from .runs import ScoreName

_PYTHON_SPELLINGS = {"null": "None", "true": "True", "false": "False"}


def find_baselines(experiments: Sequence[Experiment], name: str, score: ScoreName) -> dict[str, Experiment]:
    """Return them by env. Raises `ValueError` if the name fits none, several on one env, or one without the score."""
    finished = [experiment for experiment in experiments if experiment.is_finished]
    fitting = _fitting(finished, name)
    if not fitting:
        raise ValueError(
            f"--baseline {name} fits no finished experiment. Give a folder, or one of: {_labels(finished)}"
        )

    baselines = {}
    for env in dict.fromkeys(experiment.env for experiment in experiments):
        on_env = [experiment for experiment in fitting if experiment.env == env]
        if not on_env:
            warnings.warn(f"--baseline {name} fits no finished experiment on {env}", stacklevel=1)
        elif len(on_env) > 1:
            raise ValueError(f"--baseline {name} fits several experiments on {env}. Give one of: {_labels(on_env)}")
        elif not on_env[0].scores(score):
            raise ValueError(f"--baseline {name} has no {score} score on {env}. Choose another with --score.")
        else:
            baselines[env] = on_env[0]
    return baselines


def _fitting(experiments: Sequence[Experiment], name: str) -> list[Experiment]:
    """The name is a whole label, or else a folder that holds some of an experiment's runs, or else words of a label."""
    folder = Path(name).resolve()
    words = _words_of(name)
    by_label = [experiment for experiment in experiments if experiment.label == name]
    by_folder = [other for other in experiments if any(run.path.is_relative_to(folder) for run in other.runs)]
    by_words = [experiment for experiment in experiments if words <= _words_of(experiment.label)]
    return next((found for found in (by_label, by_folder, by_words) if found), [])


def _words_of(label: str) -> set[str]:
    words = set()
    for word in label.split():
        key, equals, value = word.partition("=")
        words.add(key + equals + _in_one_spelling(value))
    return words


def _in_one_spelling(value: str) -> str:
    """An override may say `1e-3` or `null` where a label says `0.001` or `None`."""
    try:
        return str(float(value))
    except ValueError:
        return _PYTHON_SPELLINGS.get(value, value)


def _labels(experiments: Sequence[Experiment]) -> str:
    return ", ".join(dict.fromkeys(repr(experiment.label) for experiment in experiments))
