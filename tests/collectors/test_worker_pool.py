"""`WorkerPool`: the user's own objects in workers."""

import threading

import pytest
import torch

from rollspec.collectors import EnvError, WorkerPool


@pytest.mark.parametrize("policy", [None, torch.nn.Linear(1, 1)], ids=["no policy", "policy"])
def test_step_timeout_applies_to_a_method_that_has_not_ticked(policy):
    class Stuck:
        def __init__(self, tick):
            pass

        def hang(self):
            threading.Event().wait()

        def close(self):
            pass

    with WorkerPool([Stuck], step_timeout=0.2, startup_timeout=30) as pool:
        if policy is not None:
            pool.set_policy(0, policy)
        pool.submit(0, "hang")
        with pytest.raises(EnvError, match="step_timeout"):
            pool.result()
