"""What surrounds a job: its folder, Hydra's record of it, and a process that it leaves as it found it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from ...common.secrets import mask_uri_passwords


class SweepCheck(Callback):
    """Runs before a sweep writes anything. Hydra would turn any error but an exit into a warning."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        sweep: Any = OmegaConf.to_container(config.hydra.sweep)
        folder = Path(config.hydra.sweep.dir)
        stored = config.hydra.sweeper.get("storage")  # such a study numbers its jobs on from the last
        taken = sweep["subdir"] == "${hydra.job.num}" and (folder / "0" / "run.json").exists()
        if taken and config.resume != "auto" and not stored:
            sys.exit(f"rollspec train: {folder} already holds a sweep. Add resume=auto, or choose another folder.")
        if stored and _major("optuna") < 3 and _major("sqlalchemy") >= 2:
            sys.exit('rollspec train: Optuna 2 cannot store a study with SQLAlchemy 2. Run: pip install "sqlalchemy<2"')


def _major(package: str) -> int:
    return int(metadata.version(package).split(".")[0])


def record_overrides(config: DictConfig, folder: Path) -> None:
    """As Hydra would, which does it before a job can refuse the folder."""
    own: Any = HydraConfig.get()
    if own.output_subdir is None:
        (folder / ".hydra").mkdir(exist_ok=True)
        for name, part in {"config": config, "hydra": {"hydra": own}, "overrides": own.overrides.task}.items():
            lines = OmegaConf.to_yaml(part).splitlines(keepends=True)
            (folder / ".hydra" / f"{name}.yaml").write_text("".join(map(mask_uri_passwords, lines)), encoding="utf-8")


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """A sweep's jobs share a process, and so do calls of `main`."""
    root, torch = logging.getLogger(), sys.modules.get("torch")
    level, handlers, threads = root.level, list(root.handlers), torch and torch.get_num_threads()
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        try:
            yield
        finally:
            root.setLevel(level)
            root.handlers[:] = handlers
            if torch:
                torch.set_num_threads(threads)
