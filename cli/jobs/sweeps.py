"""Refusing a sweep that cannot go well. `conf/train.yaml` gives `SweepCheck` to Hydra as a callback."""

from __future__ import annotations

import sys
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from ...common.runs import is_run
from ...common.secrets import mask
from .train_config import AUTO


class SweepCheck(Callback):
    """Runs before a sweep writes anything. It exits, since Hydra would turn any exception into a warning."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        # Optuna numbers the jobs of a stored study on from its last, so those never meet an earlier job's folder.
        stores_study = bool(config.hydra.sweeper.get("storage"))
        if stores_study:
            _check_optuna_can_store()
            _warn_of_secrets_in_study(config)
        elif _numbers_job_folders(config) and is_run(folder / "0") and config.resume != AUTO:
            sys.exit(f"rollspec train: {folder} already holds a sweep. Add resume=auto, or choose another folder.")


def _numbers_job_folders(config: DictConfig) -> bool:
    """Whether the jobs' folders are 0, 1 and so on, as they are by default."""
    unresolved_sweep: Any = OmegaConf.to_container(config.hydra.sweep)
    return bool(unresolved_sweep["subdir"] == "${hydra.job.num}")


def _check_optuna_can_store() -> None:
    if _major_version("optuna") < 3 and _major_version("sqlalchemy") >= 2:
        sys.exit(
            "rollspec train: Optuna 2 cannot store a study with SQLAlchemy 2. "
            'Run: pip install "sqlalchemy<2" "alembic<1.20"'
        )


def _warn_of_secrets_in_study(config: DictConfig) -> None:
    for override in OmegaConf.to_container(config.hydra.overrides.task) or ():
        if mask(override) != override:
            warnings.warn(
                f"Optuna stores {mask(override)} in the study as it was typed, with its secret. "
                "Put that in an environment variable, and write ${oc.env:NAME} in its place.",
                stacklevel=1,
            )


def _major_version(package: str) -> int:
    major, *_ = metadata.version(package).split(".")
    return int(major)
