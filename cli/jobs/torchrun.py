"""A job under `torchrun`. Rank 0 composes and plans it as if it were alone, and sends the other ranks the result.

So they need not see the run's folder, and all agree on its name, on a seed that is drawn, and on a sweep's choices.
A process that is alone imports no torch here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.imports import import_large
from ...common.launch import current_launch
from ...common.secrets import declare_secret, declared_variables
from ...common.seeds import draw_seed
from .job import Job, JobResult, job_scope, run_job
from .python_objects import PythonObjects

if TYPE_CHECKING:
    from ...training import Ranks


class _Order(NamedTuple):
    """What rank 0 sends. The job lacks the user's Python objects, of which each rank has its own."""

    job: Job
    how_to_resume: str
    secret_variables: list[str]


def is_follower() -> bool:
    """Whether this process is to `follow` another."""
    return current_launch().rank > 0


def _joined_ranks() -> AbstractContextManager[Ranks]:
    import_large("rollspec.training")
    from ...training.ranks.ranks import joined_ranks

    return joined_ranks()


@contextlib.contextmanager
def leading() -> Iterator[None]:
    """Put this around all that plans jobs and calls `lead`. When it ends, so does `follow` on the other ranks."""
    if current_launch().world_size == 1:
        yield
        return
    with _joined_ranks():
        yield
        with _joined_ranks() as ranks:
            ranks.broadcast(None)


def lead(job: Job, how_to_resume: str) -> JobResult:
    """As `run_job`, together with any other ranks."""
    if current_launch().world_size == 1:
        return run_job(job, how_to_resume)
    if job.config["seed"] is None:
        job = job._replace(config={**job.config, "seed": draw_seed()})
    with _joined_ranks() as ranks:
        plain_job = job._replace(hydra_files={}, objects={}, callbacks=())
        ranks.broadcast(_Order(plain_job, how_to_resume, declared_variables()))
        return run_job(job, how_to_resume)


def follow(
    objects: PythonObjects, callbacks: Sequence[Any] = (), check: Callable[[Job], None] | None = None
) -> list[JobResult]:
    """Run each job that rank 0 leads. `check` is shown it first."""
    results: list[JobResult] = []
    with _joined_ranks():
        while True:
            with _joined_ranks() as ranks, job_scope():
                order: _Order | None = ranks.broadcast(None)
                if order is None:
                    return results
                declare_secret(order.secret_variables)
                if check is not None:
                    check(order.job)
                job = order.job._replace(objects=objects, callbacks=callbacks)
                results.append(run_job(job, order.how_to_resume))
