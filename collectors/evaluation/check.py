"""`check`: whether an env can be trusted in a collector."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...common.arguments import whole_number
from ...specs import SpecMismatchError, SpecRegistry
from ...specs.errors import EnvError
from ...specs.registry import EnvLike
from ..batches.layout import Layout
from ..env_groups.shard import Seeding
from ..parallel.env_arguments import resolve_envs
from .random_run import Chunk, RandomRun, RunSetup, first_difference

_PATIENCE = 10  # It plays up to this many times the steps that were asked for, to see an episode end.


class Finding(NamedTuple):
    """`passed` is None for a test that could not be made. A failure's `detail` ends with the mend."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class CheckReport:
    """What `check` found, as `(name, passed, detail)` for each test. Print it to read it."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether no test failed. A skipped test is no failure."""
        return all(finding.passed is not False for finding in self.findings)

    def __str__(self) -> str:
        words = {True: "ok", False: "FAILED", None: "skipped"}
        return "\n".join(f"{words[passed]:<8}{name}: {detail}" for name, passed, detail in self.findings)


def check(
    env: EnvLike, *, steps: int = 500, num_envs: int = 4, seed: int = 0, registry: SpecRegistry | None = None
) -> CheckReport:
    """Play the same seeds and random actions in several arrangements, and compare what comes back.

    It tests that the env stays inside its spaces, repeats from a seed, is not disturbed by other
    instances in its process, and can be resumed in mid-episode. It plays more than `steps` where that
    takes it into a second episode.

    Raises:
        EnvError: The env could not be built.
    """
    steps = whole_number("steps", steps, 2)
    num_envs = whole_number("num_envs", num_envs, 2)
    if registry is None:
        registry = SpecRegistry()
    all_envs, _ = resolve_envs(env, registry, num_envs, num_envs)
    apart = RunSetup(all_envs, num_envs, Seeding(whole_number("seed", seed, 0)))

    with RandomRun(apart) as run:
        try:
            findings = [_check_spaces(run, steps)]
        except _ENV_FAULTS as error:
            return CheckReport((_fault("spaces", error),))

    if run.first_episode_end is None:
        detail = f"no episode ended in {run.steps} steps, so only the first reset is tested. Ask for more steps."
        findings.append(Finding("later episodes", None, detail))
    else:
        # Even the half before the resume is to reach a second episode.
        steps = max(steps, 2 * (run.first_episode_end + 2))
    return CheckReport((*findings, *_compare_runs(apart, steps)))


def _compare_runs(apart: RunSetup, steps: int) -> list[Finding]:
    """In the set-up `apart`, each env has a process of its own."""
    recipe = apart.all_envs.sources[0].recipe
    repeats = _guarded("repeats", lambda: _check_repeats(apart, steps))
    if recipe.batched:
        return [
            repeats,
            Finding("independent", None, "a batched env is one instance in its process"),
            Finding("resumes", None, "a batched env begins new episodes when a run is resumed"),
        ]

    together = apart._replace(num_workers=1)
    if recipe.isolated:
        independent = Finding("independent", True, "isolated=True gives each env a process of its own")
    else:
        independent = _guarded("independent", lambda: _check_independent(apart, together, steps, repeats))
    resumed = together if independent.passed and not recipe.isolated else apart
    return [repeats, independent, _guarded("resumes", lambda: _check_resumes(resumed, steps))]


_ENV_FAULTS = (EnvError, SpecMismatchError, ValueError)


def _guarded(name: str, test: Callable[[], Finding]) -> Finding:
    try:
        return test()
    except _ENV_FAULTS as error:
        return _fault(name, error)


def _fault(name: str, error: Exception) -> Finding:
    # The error's own advice is to run this very check.
    message, _, _ = str(error).partition(". Run ")
    return Finding(name, False, f"{message}\nMend the env, or add a wrapper that does.")


def _check_spaces(run: RandomRun, steps: int) -> Finding:
    problem = None
    # It plays on after a problem, to find where the first episode ends.
    for chunk in itertools.chain(run.play(steps), run.play_until_an_episode_ends(_PATIENCE * steps)):
        if problem is None:
            problem = _find_value_out_of_bounds(chunk, run.layout)
    if problem is not None:
        return Finding("spaces", False, problem)
    return Finding("spaces", True, f"everything stayed inside its space in {run.steps} steps")


def _find_value_out_of_bounds(chunk: Chunk, layout: Layout) -> str | None:
    """Only boxes are looked at, since any collector refuses other values that are outside their spaces."""
    boxes = [leaf for leaf in layout.observation + layout.reward if leaf.kind == "box"]
    for leaf in boxes:
        for key in (leaf.key, ("next", *leaf.key)):
            values = chunk.values.get(key)
            if values is None:
                continue
            outside = np.argwhere((values < leaf.low) | (values > leaf.high))
            if len(outside):
                env_index, step, *position = outside[0]
                return (
                    f"{'.'.join(key)} holds {values[env_index, step, *position]} at step {chunk.first_step + step} of "
                    f"env {env_index}, outside {leaf.low[*position]} to {leaf.high[*position]}. Widen the space, or "
                    "clip the value."
                )
    return None


def _check_repeats(setup: RunSetup, steps: int) -> Finding:
    # The envs get the same seeds, but the global generators another, so that an env which draws from those differs.
    env_seeds = setup.seeding.env_seeds(setup.all_envs)
    again = setup._replace(seeding=Seeding(setup.seeding.seed, seed_epoch=1, fixed_env_seeds=env_seeds))
    with RandomRun(setup) as one, RandomRun(again) as other:
        difference = first_difference(one, other, steps)
    if difference is None:
        return Finding("repeats", True, f"two runs from the same seeds did not differ in {steps} steps")
    advice = "Call super().reset(seed=seed), and draw only from self.np_random."
    return Finding("repeats", False, f"two runs from the same seeds first differ at {difference}. {advice}")


def _check_independent(apart: RunSetup, together: RunSetup, steps: int, repeats: Finding) -> Finding:
    with RandomRun(apart) as one, RandomRun(together) as other:
        difference = first_difference(one, other, steps)
    compared = "alone in a process and interleaved with other instances"
    if difference is None:
        return Finding("independent", True, f"{compared}, it did not differ in {steps} steps")
    if not repeats.passed:
        detail = "an env that does not repeat cannot be compared; isolated=True is the safe choice"
        return Finding("independent", None, detail)
    advice = "The instances share state: set isolated=True in the recipe."
    return Finding("independent", False, f"{compared}, it first differs at {difference}. {advice}")


def _check_resumes(setup: RunSetup, steps: int) -> Finding:
    steps_before = steps // 2
    with RandomRun(setup) as original, RandomRun(setup) as resumed:
        for _ in original.play(steps_before):
            pass
        problem = resumed.go_on_from(original)
        if problem is None:
            difference = first_difference(original, resumed, steps - steps_before)
            if difference is not None:
                problem = f"the resumed run first differs at {difference}"
    if problem is None:
        return Finding("resumes", True, f"resumed in new processes at step {steps_before}, it went on exactly")

    advice = "Keep nothing from one episode to the next but self.np_random"
    if not setup.all_envs.sources[0].recipe.seed_each_episode:
        advice += "; if it has other generators, set seed_each_episode=True in the recipe"
    return Finding("resumes", False, f"{problem}. {advice}.")
