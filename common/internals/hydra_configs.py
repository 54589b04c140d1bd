"""How Hydra saves a job's configs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..temporary import temporary_attribute


def saving_job_configs_with(
    hydra_core_utils: ModuleType, save: Callable[[Any, str, Path], None]
) -> AbstractContextManager[None]:
    """In this block, Hydra writes each file of a job's `output_subdir` with `save(config, file_name, folder)`.

    The module is passed in, since only `cli/` imports Hydra.
    """
    return temporary_attribute(hydra_core_utils, "_save_config", save)
