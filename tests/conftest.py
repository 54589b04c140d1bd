"""Fixtures import torch for themselves, since xdist's controller loads this file before it starts any test process."""

import gc
import os
import random
import signal

import cloudpickle
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Full collections took a tenth of the time of tests that import or trace much.
gc.set_threshold(700, 10, 1000)
# A shell ignores Ctrl-C in a background job, and the scripts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(
    OMP_NUM_THREADS="1", MLFLOW_DISABLE_TELEMETRY="true", RAY_USAGE_STATS_ENABLED="0", SDL_AUDIODRIVER="dummy"
)
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (or Ray's workers starve beside other tests)

MODES = {
    "local": {"num_workers": 0},
    "central": {"num_workers": 2, "inference": "central"},
    "workers": {"num_workers": 2, "inference": "workers"},
}


@pytest.fixture(scope="session", autouse=True)
def shared_fork_servers():
    """Collectors that are open together share a fork server. Holding these spares each test the import of torch."""
    from rollspec.collectors.parallel.preloads import STEP_PRELOAD, TORCH_PRELOAD, TORCHRL_PRELOAD
    from rollspec.collectors.processes.fork_server import ForkServer

    acquire = ForkServer.acquire

    def acquire_with_preload(modules, environ):
        if not environ:
            modules = (*modules, "worker_preload")
        return acquire(modules, environ)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ForkServer, "acquire", acquire_with_preload)
        servers = [ForkServer.acquire(modules, {}) for modules in (STEP_PRELOAD, TORCH_PRELOAD, TORCHRL_PRELOAD)]
        gc.freeze()  # Later collections then skip the imported modules.
        yield
        for server in servers:
            server.release()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSPEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def classes_travel_as_a_notebooks_do(request):
    """Workers cannot import a test module."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture(params=["central", "workers"])
def process_mode(request):
    return MODES[request.param]
