"""Having Hydra compose rollspec's config in a process that may be running a Hydra app of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict

from ..cli.jobs.interpolations import escape_interpolations
from ..cli.jobs.resuming import register_config_for_resume
from ..cli.resolvers import register_resolvers
from ..common.temporary import temporary_attribute
from .settings import Settings


@contextlib.contextmanager
def composed_config(settings: Settings, folder: Path | None, from_stored_run: bool) -> Iterator[DictConfig]:
    """Inside the block, Hydra's state is as in a job of `rollspec train`. After it, that is the user's again.

    Args:
        folder: None stands for a new one under `runs/`.
        from_stored_run: The config of the folder's run takes the place of `conf/train.yaml`.
    """
    register_resolvers()
    config_name = "train"
    if from_stored_run:
        assert folder is not None
        config_name = register_config_for_resume(folder.resolve(), settings.keys)
    choices = [f"{group}={name}" for group, name in settings.choices.items()]

    with _hydra_set_aside():
        setup_globals()
        with hydra.initialize_config_module("rollspec.conf", version_base="1.3"):
            config = hydra.compose(config_name, choices, return_hydra_config=True)
        settings.apply_to(config)

        output_dir = Path(config.hydra.run.dir) if folder is None else folder
        config.hydra.runtime.output_dir = escape_interpolations(str(output_dir.absolute()))
        # The job looks here for the keys that the user has set. Their values are in the config.
        config.hydra.overrides.task = [*choices, *(key for key in settings.keys if key not in settings.choices)]
        HydraConfig.instance().set_config(config)
        job_config = config.copy()
        with open_dict(job_config):
            del job_config["hydra"]
        OmegaConf.set_struct(job_config, True)
        yield job_config


@contextlib.contextmanager
def _hydra_set_aside() -> Iterator[None]:
    """Hydra keeps its state in singletons, and refuses to be initialised twice."""
    users_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().hydra = None
    try:
        with (
            temporary_attribute(HydraConfig.instance(), "cfg", None),
            temporary_attribute(VersionBase.instance(), "version_base", VersionBase.instance().getbase()),
            temporary_attribute(JobRuntime(), "conf", OmegaConf.create()),
        ):
            yield
    finally:
        GlobalHydra.instance().hydra = users_hydra  # By now the singleton is another object.
