import contextlib

import pytest

from rollspec.collectors import MultiSyncCollector, Replay, ReplayRecorder, evaluate
from rollspec.collectors.evaluation import replay_recorder
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecRegistry

ENV_MODULE = """
import sys

FOUND_TORCH = "torch" in sys.modules
{imports}
import toy_envs


class Env(toy_envs.Walk):
    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        return observation, float(FOUND_TORCH), True, truncated, info
"""


@pytest.fixture
def source_that(tmp_path, monkeypatch):
    """The env's return is 1 if its worker had torch before it imported the env's module, and otherwise 0."""

    def write(imports, name):
        (tmp_path / f"{name}.py").write_text(ENV_MODULE.format(imports=imports))
        monkeypatch.syspath_prepend(tmp_path)
        return SpecRegistry().resolve(EnvRecipe(f"{name}:Env"))

    return write


def found_torch(source):
    return evaluate(source, None, episodes=1, num_workers=1).returns.item() == 1


def test_only_the_first_worker_of_an_env_has_to_import_its_torch(source_that, monkeypatch):
    source = source_that("import torch", "with_torch")
    assert not found_torch(source)
    assert found_torch(source)

    monkeypatch.setattr(replay_recorder, "cores_per_rank", lambda: 2)
    policy = actor_critic(SpecRegistry().get("toy_envs:Walk"))
    with contextlib.closing(ReplayRecorder()) as recorder:
        recorder.start(source, policy, "replays", episodes=1)
        [path] = recorder.finish()
    assert Replay.read(path).rewards == [1]


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 1, "inference": "workers"}, {"num_workers": 2, "local_worker": True}],
    ids=["in the caller", "beside the policy", "in a local worker"],
)
def test_an_env_without_torch_is_not_given_it_for_having_run_beside_it(source_that, options):
    source = source_that("", "without_torch")
    with MultiSyncCollector(
        source, policy_factory=actor_critic, num_envs=2, frames_per_batch=4, **options
    ) as collector:
        collector.next()
    assert not found_torch(source)
    assert not found_torch(source)
