"""Schedules, which change an algorithm's settings as the run goes on. They have no state."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .settings import check_setting

# What a user gives: a kind's name; a mapping with `kind`, `warmup` and `end`; or a function from the share of the run
# that is done to a factor on the setting.
ScheduleConfig = str | Mapping[str, Any] | Callable[[float], float]
# From a setting's own value, and the share of the run that is done, to its value at that point.
Schedule = Callable[[float, float], float]

# Each maps the share of the decay that is done to the share of the way that is left.
_KINDS: dict[str, Callable[[float], float]] = {
    "constant": lambda decay_done: 1.0,
    "linear": lambda decay_done: 1 - decay_done,
    "cosine": lambda decay_done: (1 + math.cos(math.pi * decay_done)) / 2,
}
_NUM_TRIAL_POINTS = 20


@dataclass(frozen=True)
class _WarmUpAndDecay:
    """Rises linearly from 0 to the setting over the share `warmup` of the run, and then decays to `end`."""

    kind: str
    warmup: float
    end: float

    def __call__(self, value: float, fraction_done: float) -> float:
        if fraction_done < self.warmup:
            return value * fraction_done / self.warmup
        decay_done = (fraction_done - self.warmup) / (1 - self.warmup)
        return self.end + (value - self.end) * _KINDS[self.kind](decay_done)


@dataclass(frozen=True)
class _Factor:
    """Multiplies the setting `name` by what a user's function returns."""

    name: str
    function: Callable[[float], float]

    def __call__(self, value: float, fraction_done: float) -> float:
        factor = self.function(fraction_done)
        try:
            return check_setting(self.name, value * float(factor))
        except (TypeError, ValueError) as error:
            raise ValueError(f"the schedule of {self.name} returned {factor!r} at {fraction_done:g}: {error}") from None


def parse_schedules(configs: Mapping[str, ScheduleConfig] | None, settings: Mapping[str, float]) -> dict[str, Schedule]:
    """Raises `ValueError` for a schedule that is malformed, or is of no setting."""
    schedules: dict[str, Schedule] = {}
    for name, config in ({} if configs is None else configs).items():
        if name not in settings:
            raise ValueError(f"schedules names {name!r}, which is not among the settings {list(settings)}")
        if callable(config):
            schedules[name] = _Factor(name, config)
            for point in range(_NUM_TRIAL_POINTS):  # So that a mistake shows now, and not late in the run.
                schedules[name](settings[name], point / _NUM_TRIAL_POINTS)
        else:
            schedules[name] = _parse_decay(name, config)
    return schedules


def _parse_decay(name: str, config: str | Mapping[str, Any]) -> _WarmUpAndDecay:
    options = dict(config) if isinstance(config, Mapping) else {"kind": config}
    kind = options.get("kind")
    if kind not in list(_KINDS) or not options.keys() <= {"kind", "warmup", "end"}:
        raise ValueError(
            f"the schedule of {name} must be one of {list(_KINDS)}, a mapping with such a kind and perhaps a warmup "
            f"and an end, or a function; not {config!r}"
        )
    if kind == "constant" and "end" in options:
        raise ValueError(f"the schedule of {name} is constant, and so has no end. Use linear or cosine.")
    warmup = check_setting(f"the warmup of {name}, a share of the run,", options.get("warmup", 0.0), is_fraction=True)
    if warmup == 1:
        raise ValueError(f"the warmup of {name} must end before the run does, and so be less than 1")
    return _WarmUpAndDecay(str(kind), warmup, end=check_setting(name, options.get("end", 0.0)))


def apply_schedules(
    settings: Mapping[str, float], schedules: Mapping[str, Schedule], fraction_done: float
) -> dict[str, float]:
    """Return each setting's value once this share of the run is done."""
    scheduled = dict(settings)
    for name in settings.keys() & schedules.keys():
        scheduled[name] = schedules[name](settings[name], fraction_done)
    return scheduled
