"""`rollspec train`: have Hydra compose a config from the arguments, and run it as one job or as a sweep of several."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import CompactHydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from ...common.runs import is_run
from ...common.secrets import mask
from ...common.temporary import temporary_attribute
from ...common.text import format_table
from ..jobs.config_files import reading_files_as_saved
from ..jobs.hydra_output import masking_hydras_output
from ..jobs.job import job_scope, plan_job
from ..jobs.objective import ObjectiveValue
from ..jobs.process_state import restoring_process_state
from ..jobs.resuming import register_config_for_resume
from ..jobs.torchrun import follow, is_follower, lead, leading
from ..jobs.train_config import AUTO
from ..mistakes import is_mistake
from ..resolvers import register_resolvers

_RESUME_ARGUMENT = re.compile(r"\+*resume=")


def main(argv: Sequence[str]) -> None:
    if is_follower():
        follow(objects={})
        return
    with leading():
        _run_hydra(list(argv))


def _run_hydra(arguments: list[str]) -> None:
    register_resolvers()
    config_name = "train"
    run_to_resume = _run_to_resume(arguments)
    if run_to_resume is not None:
        # The run's own config takes the place of conf/train.yaml, and the other arguments override that.
        arguments = [argument for argument in arguments if not _RESUME_ARGUMENT.match(argument)]
        config_name = register_config_for_resume(run_to_resume, arguments)

    hydra_app = hydra.main("pkg://rollspec.conf", config_name, version_base="1.3")(_run_job_with_short_errors)
    hydra_argv = [sys.argv[0], *arguments]  # Hydra reads its arguments only from `sys.argv`.
    with (
        temporary_attribute(sys, "argv", hydra_argv),
        reading_files_as_saved(),
        masking_hydras_output(),
        restoring_process_state(),
    ):
        hydra_app()


def _run_to_resume(arguments: Sequence[str]) -> Path | None:
    """Return the folder that the last `resume=` names. `resume=auto` names none, unless a run has that very name."""
    folder = None
    for argument in arguments:
        _, _, value = argument.partition("=")
        if _RESUME_ARGUMENT.match(argument) and value != "null":
            folder = value.strip("'\"")
    if folder is None or (folder == AUTO and not is_run(Path(folder))):
        return None
    return Path(folder).resolve()


def _run_job_with_short_errors(composed: DictConfig) -> ObjectiveValue:
    """Hydra calls this for each job. It prints a `CompactHydraException` without a traceback."""
    try:
        return _run_job(composed)
    except Exception as error:
        if is_mistake(error) or isinstance(error, OmegaConfBaseException):
            raise CompactHydraException(f"rollspec train: {mask(str(error))}") from None
        raise


def _run_job(composed: DictConfig) -> ObjectiveValue:
    with job_scope():
        job = plan_job(composed, objects={})
        result = lead(job, how_to_resume="rollspec train " + shlex.quote(f"resume={job.folder}"))
    print(_format_summary(result.summary))
    return result.objective


def _format_summary(summary: Mapping[str, Any]) -> str:
    rows = []
    for name, value in summary.items():
        text = f"{value:,.6g}" if isinstance(value, float) else str(value)
        rows.append((name, text))
    return format_table(rows)
