"""A job's objective: the entry of the run's summary that the job returns, for a sweep to optimise."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ...common.secrets import reveal
from .train_config import TrainConfig

Objective = str | list[str] | None
ObjectiveValue = float | list[float]

_DEFAULT_OBJECTIVE = "eval_return_mean"
_OBJECTIVE_WITHOUT_EVALUATION = "return_mean"
_IN_EVERY_SUMMARY = ("frames", "seconds", "seed", "episodes", "best_frames")
# Each group of agents has such entries, and only the env can say which groups there are.
_GROUP_RETURN = re.compile(r"(eval_)?return_.+_mean")


def choose_objective(config: TrainConfig, is_in_sweep: bool) -> Objective:
    """Return the config's objective. One that the summary will lack is an error in a sweep, and otherwise a warning."""
    objective = config["objective"]
    available = _summary_names(config)
    if objective == _DEFAULT_OBJECTIVE and objective not in available:
        return _OBJECTIVE_WITHOUT_EVALUATION  # The final evaluation has been turned off.

    names = objective if isinstance(objective, list) else [objective]
    for name in names:
        if name is None or name in available or _GROUP_RETURN.fullmatch(str(name)):
            continue
        message = f"the objective {name!r} will not be in the summary, which has {', '.join(available)}"
        if is_in_sweep:
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)
    return objective


def objective_value(objective: Objective, summary: Mapping[str, Any]) -> ObjectiveValue:
    """An entry that the summary lacks counts as NaN."""
    if objective is None:
        return math.nan
    if isinstance(objective, list):
        return [summary.get(name, math.nan) for name in objective]
    value: float = summary.get(objective, math.nan)
    return value


def _summary_names(config: TrainConfig) -> list[str]:
    """Name the entries that the summary will have, apart from those of groups of agents."""
    # These import torch.
    from ...training.callbacks.evaluator import EvalOptions, final_metric_names
    from ...training.callbacks.options import options_from
    from ...training.tracking.trackers import Trackers

    eval_options = options_from(EvalOptions, reveal(config["eval"]), "evaluation")
    trackers = Trackers(config["trackers"], groups=())
    return [*_IN_EVERY_SUMMARY, *trackers.names, *final_metric_names(eval_options)]
