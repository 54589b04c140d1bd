"""Sorting runs into experiments, and labelling those. An experiment is the runs that differ only in their seed."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...common.secrets import mask
from .runs import ReportedRun, ScoreName, without_module
from .settings import SPECS, UNSET, Settings, is_same, without_source

_MAX_NAMED_SETTINGS = 3  # In a label, unless it takes more to tell the experiment from another.


class Experiment(NamedTuple):
    """Runs with the same settings on one env, each with a seed of its own."""

    env: str
    label: str  # It tells this experiment from the others on that env.
    differences: Settings  # All in which it differs from any of those that have its algorithm.
    runs: list[ReportedRun]

    @property
    def is_finished(self) -> bool:
        return self.runs[0].is_finished

    def scores(self, name: ScoreName) -> list[float]:
        """Of the runs that have it."""
        return [run.scores[name] for run in self.runs if name in run.scores]

    def has_finite(self, name: ScoreName) -> bool:
        """Whether it has that score, and no run has diverged to NaN or infinity."""
        scores = self.scores(name)
        return bool(scores) and all(math.isfinite(score) for score in scores)


def group_into_experiments(runs: Sequence[ReportedRun]) -> list[Experiment]:
    """The experiments on one env come together. Apart from that, they are in the order of their first runs."""
    experiments = []
    for env in dict.fromkeys(run.env for run in runs):
        groups = _join_seeds(_group_equals([run for run in runs if run.env == env]))
        first_runs = [group[0] for group in groups]
        labels: list[str] = []
        for group in groups:
            rivals = _rivals(group[0], first_runs)
            differences = _differences(group[0], rivals)
            labels.append(_numbered(_label(group[0], differences, rivals), labels))
            experiments.append(Experiment(env, labels[-1], differences, _one_for_each_seed(group)))
    for experiment in experiments:
        _warn_if_unrecorded(experiment)
    return experiments


def differing_names(runs: Sequence[ReportedRun]) -> list[str]:
    """The settings in which these runs are not all alike."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if not all(_agree(runs[0], run, name) for run in runs)]


# Grouping


def _group_equals(runs: Sequence[ReportedRun]) -> list[list[ReportedRun]]:
    groups: list[list[ReportedRun]] = []
    for run in runs:
        equal_group = next((group for group in groups if _are_equal(group[0], run)), None)
        if equal_group is None:
            groups.append([run])
        else:
            equal_group.append(run)
    return groups


def _are_equal(run: ReportedRun, other: ReportedRun) -> bool:
    if run.is_finished != other.is_finished or run.settings.keys() != other.settings.keys():
        return False
    return all(is_same(value, other.settings[name]) for name, value in run.settings.items())


def _join_seeds(groups: Sequence[list[ReportedRun]]) -> list[list[ReportedRun]]:
    """Join groups of one seed each whose settings hold that seed, as in `init_from=old/0` and `init_from=old/1`.

    This comes second, because seed 0 also starts from `old/0` in an experiment all of whose seeds do.
    """
    result: list[list[ReportedRun]] = []
    open_groups: list[list[ReportedRun]] = []
    for group in groups:
        has_one_seed = len({run.seed for run in group}) == 1
        fitting = [other for other in open_groups if has_one_seed and _fits(group[0], other)]
        if fitting:
            fitting[0].extend(group)
            continue
        result.append(list(group))
        if has_one_seed:
            open_groups.append(result[-1])
    return [_with_seeds_hidden(group) for group in result]


def _with_seeds_hidden(group: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Make the runs' settings equal, so that a label holds for all of them."""
    hidden = {name: _seed_hidden(group[0], name) for name in differing_names(group)}
    return [run._replace(settings=run.settings | hidden) for run in group]


def _fits(run: ReportedRun, group: Sequence[ReportedRun]) -> bool:
    for other in group:
        if run.is_finished != other.is_finished or run.seed == other.seed:
            return False
        for name in run.settings.keys() | other.settings.keys():
            if not _agree(run, other, name) and not is_same(_seed_hidden(run, name), _seed_hidden(other, name)):
                return False
    return True


def _agree(run: ReportedRun, other: ReportedRun, name: str) -> bool:
    return is_same(run.settings.get(name, UNSET), other.settings.get(name, UNSET))


def _seed_hidden(run: ReportedRun, name: str) -> Any:
    """A setting, with SEED for the run's seed: as the value of a `seed`, as a folder, or in such text as `seed_3`."""
    value = run.settings.get(name, UNSET)
    if isinstance(value, str):
        value = re.sub(rf"(?i)(seed[-_=]?){run.seed}(?!\d)", r"\1SEED", value)
        return re.sub(rf"(?<![^/\\]){run.seed}(?=[/\\])|(?<=[/\\]){run.seed}$", "SEED", value)
    is_seed = "seed" in name.lower() and value == run.seed
    return "SEED" if is_seed else value


def _one_for_each_seed(group: Sequence[ReportedRun]) -> list[ReportedRun]:
    """A seed that was launched twice is not two observations."""
    by_seed: dict[int, ReportedRun] = {}
    for run in group:
        first = by_seed.setdefault(run.seed, run)
        if first is not run:
            warnings.warn(
                f"{run.path} is left out, since {first.path} has the same settings and the same seed, {run.seed}",
                stacklevel=1,
            )
    return list(by_seed.values())


def _warn_if_unrecorded(experiment: Experiment) -> None:
    first = experiment.runs[0]
    if first.unrecorded and len(experiment.runs) > 1:
        warnings.warn(
            f"{first.path} and {len(experiment.runs) - 1} more are pooled, but an earlier release did not store their "
            f"{' or '.join(first.unrecorded)}. If they differ in that, report them separately.",
            stacklevel=1,
        )


# Labelling


def _algorithm(run: ReportedRun) -> str:
    return without_module(str(run.settings.get("algo._target_", "run")))


def _rivals(run: ReportedRun, all_runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Those that its label must tell it from, and itself. A run that has crashed changes no finished one's label."""
    rivals = [other for other in all_runs if _algorithm(other) == _algorithm(run)]
    return [other for other in rivals if other.is_finished] if run.is_finished else rivals


def _differences(run: ReportedRun, rivals: Sequence[ReportedRun]) -> Settings:
    """What only repeats another difference is left out. The specs come last, since they follow from the env."""
    names = differing_names(rivals)
    names.sort(key=lambda name: (name == SPECS, without_source(name) != name))
    differences: Settings = {}
    for name in names:
        may_repeat = name == SPECS or without_source(name) != name
        if not may_repeat or _tells_more(name, list(differences), run, rivals):
            differences[name] = run.settings.get(name, UNSET)
    return dict(mask(differences))  # An earlier release stored some secrets in clear.


def _tells_more(name: str, named: Sequence[str], run: ReportedRun, rivals: Sequence[ReportedRun]) -> bool:
    """Whether this setting tells the run from a rival that the `named` ones do not."""
    still_alike = [rival for rival in rivals if all(_agree(run, rival, other_name) for other_name in named)]
    return any(not _agree(run, rival, name) for rival in still_alike)


def _label(run: ReportedRun, differences: Settings, rivals: Sequence[ReportedRun]) -> str:
    """Name the algorithm and what differs. Of many differences, name just enough to tell this from its rivals."""
    names = list(differences)
    if len(names) > _MAX_NAMED_SETTINGS:
        names = []
        for name in differences:
            if _tells_more(name, names, run, rivals):
                names.append(name)

    words = [_algorithm(run), *[_word_for(name, differences[name]) for name in names]]
    if len(names) < len(differences):
        words.append(f"and {len(differences) - len(names)} more")
    if not run.is_finished:
        words.append("(unfinished)")
    return " ".join(" ".join(words).split())  # A value may hold a line break.


def _word_for(name: str, value: object) -> str:
    """One of rollspec's own classes is named briefly, as in `algo.buffer=PrioritizedBuffer`."""
    is_nested_target = name.count(".") > 1 and name.endswith("._target_")
    if not is_nested_target:
        return f"{name}={value}"
    return f"{name.removesuffix('._target_')}={str(value).removeprefix('rollspec.training.')}"


def _numbered(label: str, taken: Sequence[str]) -> str:
    """Values that differ can print alike, as 1 and "1" do."""
    candidate = label
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{label} #{number}"
    return candidate
