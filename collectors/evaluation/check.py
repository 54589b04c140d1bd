"""`check`: whether an env can be trusted in a collector."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...common.arguments import whole_number
from ...common.keys import Values
from ...specs import SpecMismatchError, SpecRegistry
from ...specs.errors import EnvError
from ...specs.registry import EnvLike
from ..batches.layout import DONE
from ..env_groups.shard import EnvShard, Seeding, arrange
from ..parallel.shared_envs import SharedEnvs
from ..parallel.worker_options import WorkerOptions
from ..rollout import Rollout
from ..vector_env import VectorEnv

_CHUNK = 50  # steps compared at a time, to keep few images in memory
_PATIENCE = 10  # times the steps asked for, to see an episode end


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
    steps, num_envs = whole_number("steps", steps, 2), whole_number("num_envs", num_envs, 2)
    share, _ = arrange(env, registry or SpecRegistry(), num_envs, num_envs)
    alone = _Setup(share, num_envs, Seeding(whole_number("seed", seed, 0)))
    recipe = share.sources[0].recipe
    # Another seed for the global generators makes an env that draws from them fail to repeat.
    again = alone._replace(seeding=Seeding(seed, epoch=1, env_seeds=alone.seeding.seeds(share)))
    usual = alone if recipe.isolated else alone._replace(workers=1)
    with _Run(alone) as run:
        findings = [_guarded("spaces", _spaces(run, steps))]
    if not run.finished:
        return CheckReport(tuple(findings))
    if run.first_end is None:
        detail = f"no episode ended in {run.steps} steps, so only the first reset is tested. Ask for more steps."
        findings.append(Finding("later episodes", None, detail))
    else:
        steps = max(steps, 2 * (run.first_end + 2))  # so that even the half before the resume has a second episode
    findings.append(_guarded("repeats", _repeats(alone, again, steps)))
    if recipe.batched:
        findings.append(Finding("independent", None, "a batched env is one instance in its process"))
    elif recipe.isolated:
        findings.append(Finding("independent", True, "isolated=True gives each env a process of its own"))
    else:
        findings.append(_guarded("independent", _independent(alone, usual, steps, bool(findings[1].passed))))
    if recipe.batched:
        findings.append(Finding("resumes", None, "a batched env begins new episodes when a run is resumed"))
    else:
        findings.append(_guarded("resumes", _resumes(usual if findings[2].passed else alone, steps)))
    return CheckReport(tuple(findings))


Verdict = Iterator[tuple[bool | None, str]]  # lazy, so that `_guarded` sees what the env raises


def _guarded(name: str, verdict: Verdict) -> Finding:
    try:
        with contextlib.closing(verdict):  # type: ignore[type-var]
            return Finding(name, *next(verdict))
    except (EnvError, SpecMismatchError, ValueError) as error:
        return Finding(name, False, f"{str(error).split('. Run ')[0]}\nMend the env, or add a wrapper that does.")


class _Setup(NamedTuple):
    share: EnvShard
    workers: int
    seeding: Seeding


class _Run:
    def __init__(self, setup: _Setup) -> None:
        self.envs, self.steps, self.finished = (
            SharedEnvs(setup.share, WorkerOptions(setup.workers), setup.seeding),
            0,
            False,
        )
        self.first_end: int | None = None  # the step at which an episode first ended

    def __enter__(self) -> _Run:
        self.envs.described()
        return self

    def __exit__(self, *_: object) -> None:
        self.envs.close()

    @functools.cached_property
    def rollout(self) -> Rollout:
        return Rollout(VectorEnv._of(self.envs), seed=self.envs.seed)

    def play(self, steps: int) -> Iterator[tuple[int, Values]]:
        """Yield each chunk with the number of its first step."""
        rollout, layout, end = self.rollout, self.envs.layout, self.steps + steps
        while (count := min(_CHUNK, end - self.steps)) > 0:
            rollout._frames = self.steps  # which the random actions follow from
            values = rollout._segment(count).values
            if self.first_end is None and (ended := values[DONE].any((0, 2))).any():
                self.first_end = self.steps + int(ended.argmax())
            self.steps += count
            yield self.steps - count, {key: values[key] for key in (*layout.before, *layout.after)}

    def play_to_an_end(self, limit: int) -> Iterator[tuple[int, Values]]:
        while self.first_end is None and self.steps < limit:
            yield from self.play(min(_CHUNK, limit - self.steps))


def _first_difference(one: _Run, other: _Run, steps: int) -> str | None:
    for (start, ours), (_, theirs) in zip(one.play(steps), other.play(steps), strict=True):
        found = []
        for order, key in enumerate(ours):
            if len(where := np.argwhere((ours[key] != theirs[key]).swapaxes(0, 1))):
                step, env, *rest = where[0]
                values = " against ".join(str(side[key][env, step, *rest]) for side in (ours, theirs))
                found.append((step, order, f"step {start + step} of env {env}, in {'.'.join(key)} ({values})"))
        if found:
            return min(found)[2]
    return None


def _spaces(run: _Run, steps: int) -> Verdict:
    problem = None
    for start, values in itertools.chain(run.play(steps), run.play_to_an_end(_PATIENCE * steps)):
        for leaf in (leaf for leaf in run.envs.layout.observation + run.envs.layout.reward if leaf.kind == "box"):
            for key in (key for key in (leaf.key, ("next", *leaf.key)) if key in values):
                if not problem and (outside := (values[key] < leaf.low) | (values[key] > leaf.high)).any():
                    env, step, *rest = np.argwhere(outside)[0]
                    problem = (
                        f"{'.'.join(key)} holds {values[key][env, step, *rest]} at step {start + step} of env {env}, "
                        f"outside {leaf.low[*rest]} to {leaf.high[*rest]}. Widen the space, or clip the value."
                    )
    run.finished = True
    yield not problem, problem or f"everything stayed inside its space in {run.steps} steps"


def _repeats(alone: _Setup, again: _Setup, steps: int) -> Verdict:
    with _Run(alone) as one, _Run(again) as other:
        difference = _first_difference(one, other, steps)
    yield (
        not difference,
        (
            f"two runs from the same seeds first differ at {difference}. Call super().reset(seed=seed), and draw "
            "only from self.np_random."
            if difference
            else f"two runs from the same seeds did not differ in {steps} steps"
        ),
    )


def _independent(alone: _Setup, together: _Setup, steps: int, repeats: bool) -> Verdict:
    with _Run(alone) as one, _Run(together) as other:
        difference = _first_difference(one, other, steps)
    if difference and not repeats:
        yield None, "an env that does not repeat cannot be compared; isolated=True is the safe choice"
    yield (
        not difference,
        (
            f"alone in a process and interleaved with other instances, it first differs at {difference}. The "
            "instances share state: set isolated=True in the recipe."
            if difference
            else f"alone in a process and interleaved with other instances, it did not differ in {steps} steps"
        ),
    )


def _resumes(setup: _Setup, steps: int) -> Verdict:
    with _Run(setup) as one, _Run(setup) as other:
        for _ in one.play(steps // 2):
            pass
        lost, _ = other.envs.restore(one.envs.save(), setup.seeding._replace(epoch=1))
        other.steps = one.steps
        problem = next(iter(lost.values()), None)
        if not problem and (difference := _first_difference(one, other, steps - steps // 2)):
            problem = f"the resumed run first differs at {difference}"
    seeded = setup.share.sources[0].recipe.seed_each_episode
    otherwise = "" if seeded else "; if it has other generators, set seed_each_episode=True in the recipe"
    yield (
        not problem,
        (
            f"{problem}. Keep nothing from one episode to the next but self.np_random{otherwise}."
            if problem
            else f"resumed in new processes at step {steps // 2}, it went on exactly"
        ),
    )
