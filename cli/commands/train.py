"""`rollspec train`: have Hydra compose a config from the arguments, and run it as one job or as a sweep of several."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import CompactHydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from ...common.runs import is_run
from ...common.secrets import mask
from ...common.temporary import temporary_attribute
from ..jobs.config_files import reading_files_as_saved
from ..jobs.hydra_output import masking_hydras_output
from ..jobs.job import run_job
from ..jobs.objective import ObjectiveValue
from ..jobs.process_state import restoring_process_state
from ..jobs.resuming import primary_config_for_resume
from ..jobs.train_config import AUTO
from ..mistakes import is_mistake
from ..resolvers import register_resolvers

_RESUME_ARGUMENT = re.compile(r"\+*resume=")


def main(argv: Sequence[str]) -> None:
    register_resolvers()
    arguments = list(argv)
    config_name = "train"
    run_to_resume = _run_to_resume(arguments)
    if run_to_resume is not None:
        # The run's own config takes the place of conf/train.yaml, and the other arguments override that.
        arguments = [argument for argument in arguments if not _RESUME_ARGUMENT.match(argument)]
        config_name = "rollspec_resume"
        ConfigStore.instance().store(config_name, primary_config_for_resume(run_to_resume, arguments))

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
        return run_job(composed)
    except Exception as error:
        if is_mistake(error) or isinstance(error, OmegaConfBaseException):
            raise CompactHydraException(f"rollspec train: {mask(str(error))}") from None
        raise
