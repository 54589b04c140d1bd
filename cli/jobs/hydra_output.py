"""Hydra's own records of a command, which copy its config and its overrides, written without their secrets."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hydra.core.utils
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ...common.files import write_yaml
from ...common.internals.hydra_configs import saving_job_configs_with
from ...common.secrets import mask
from ...common.temporary import temporary_attribute

_SWEEP_FILES = ("multirun.yaml", "optimization_results.yaml")


def hydra_files(composed: DictConfig) -> dict[str, Any]:
    """Return what goes into the current job's `.hydra/`, by file name."""
    hydra_config = HydraConfig.get()
    if hydra_config.output_subdir is not None:
        return {}  # The user has asked Hydra to write them after all.
    return {
        "config.yaml": composed,
        "hydra.yaml": OmegaConf.create({"hydra": hydra_config}),
        "overrides.yaml": hydra_config.overrides.task,
    }


def write_hydra_files(files: Mapping[str, Any], folder: Path) -> None:
    """Hydra is told not to write them, since it would do so before the job can refuse the folder."""
    for file_name, content in files.items():
        _write_job_config(content, file_name, folder / ".hydra")


def _write_job_config(config: Any, file_name: str, folder: Path) -> None:
    write_yaml(folder / file_name, config)


@contextlib.contextmanager
def masking_hydras_output() -> Iterator[None]:
    """In this block, the files that Hydra and its sweepers write go through `write_yaml`, and their logs are masked."""
    with saving_job_configs_with(hydra.core.utils, _write_job_config), _masking_sweep_files(), _masking_logs():
        yield


def _masking_sweep_files() -> contextlib.AbstractContextManager[None]:
    """A sweeper calls `OmegaConf.save`. So may the user's own code, whose files are left alone."""
    original_save = OmegaConf.save

    def save(config: Any, f: Any, resolve: bool = False) -> None:
        if isinstance(f, str | Path) and Path(f).name in _SWEEP_FILES:
            write_yaml(Path(f), config)
        else:
            original_save(config, f, resolve)

    return temporary_attribute(OmegaConf, "save", staticmethod(save))


@contextlib.contextmanager
def _masking_logs() -> Iterator[None]:
    """A launcher logs each job's overrides. Hydra replaces the handlers for each job, so a filter would not last."""
    original_factory = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = original_factory(*args, **kwargs)
        if str(record.name).startswith("hydra"):
            record.msg = mask(record.getMessage())
            record.args = None
        return record

    logging.setLogRecordFactory(make_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(original_factory)
