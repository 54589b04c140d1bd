"""Whole episodes, as a batch and as a Minari dataset."""

import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
import toy_envs
from support import make, python, run, script, take
from tensordict import TensorDict
from torchrl.data.datasets import MinariExperienceReplay

from rollspec.cli import main
from rollspec.collectors import EnvError, collect_dataset, collect_episodes, evaluate
from rollspec.common.files import new_output
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe
from rollspec.training import load_policy


@pytest.mark.parametrize("options", [{}, {"greedy": False, "num_workers": 2}, {"max_steps": 5}])
@pytest.mark.filterwarnings("ignore:.*cut off")
def test_the_batch_has_the_episodes_that_evaluate_plays_and_a_collectors_keys(options):
    with make(toy_envs.Walk, policy_factory=partial(actor_critic, recurrent="gru"), num_workers=0) as collector:
        keys = {*take(collector).keys(True, True), ("collector", "mask")}
    options |= {"episodes": 7, "num_envs": 3, "seed": 4}
    batch, played = (play(toy_envs.Walk, collector.policy, **options) for play in (collect_episodes, evaluate))
    mask = batch["collector", "mask"]
    assert batch.shape == (7, played.lengths.max()) and set(batch.keys(True, True)) == keys
    assert mask.sum(1).tolist() == played.lengths.tolist()
    np.testing.assert_allclose(batch["next", "reward"].sum((1, 2)), played.returns, rtol=1e-5)
    assert (batch["next", "done"][..., 0].nonzero()[:, 1] + 1).tolist() == played.lengths.tolist()
    assert (batch["collector", "traj_ids"] == torch.arange(7)[:, None])[mask].all()
    for key in ("observation", "recurrent_state"):
        assert (batch[key][:, 1:] == batch["next", key][:, :-1])[mask[:, 1:]].all()
    assert not any(value[~mask].any() for value in batch.values(True, True))


def test_text_and_a_random_player_come_through():
    assert collect_episodes(toy_envs.Worded, None, episodes=1)["observation", "word"] == [[f"t{t}" for t in range(5)]]
    collect_dataset(toy_envs.Worded, None, "words-v0", episodes=1)
    assert minari.MinariDataset("words-v0/data")[0].observations["word"] == [f"t{t}" for t in range(6)]


def test_minari_and_torchrl_read_a_runs_episodes(monkeypatch, tmp_path):
    run(env="CartPole-v1", batches=1)
    main(["collect", "run", "--episodes", "20", "--sample", "-o", "data/pole-v0"])
    batch = collect_episodes("CartPole-v1", load_policy("run"), episodes=20, greedy=False)
    steps = batch[batch["collector", "mask"]]
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "data"))
    dataset = minari.load_dataset("pole-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (20, len(steps))
    assert (
        np.concatenate([episode.observations[1:] for episode in dataset]) == steps["next", "observation"].numpy()
    ).all()
    seed = next(iter(dataset.storage.get_episode_metadata([19])))["seed"]
    assert (dataset.recover_environment().reset(seed=int(seed))[0] == dataset[19].observations[0]).all()
    monkeypatch.setattr(TensorDict, "memmap_like", TensorDict.memmap_)  # TorchRL 0.15 else blanks any dataset
    stored = MinariExperienceReplay("pole-v0", 8, root="torchrl", load_from_local_minari=True)[:]
    for key in ("observation", "action", ("next", "observation"), ("next", "reward"), ("next", "done")):
        assert (stored[key] == steps[key]).all(), key
    assert [path.name for path in Path("data").iterdir()] == ["pole-v0"]


@pytest.mark.parametrize("env", [["--env", "toy_envs:Masked"], ["toy_envs:Masked"]])
def test_random_episodes_need_no_run_and_keep_their_masks(env):
    main(["collect", *env, "--random", "--episodes", "3", "-o", "random-v0"])
    for episode in minari.MinariDataset("random-v0/data"):
        assert episode.infos["action_mask"][np.arange(4), episode.actions].all()
    with pytest.raises(SystemExit, match="exists already"):
        main(["collect", *env, "--random", "-o", "random-v0"])


def test_pictures_are_exact_and_memory_does_not_grow_with_the_episodes():
    peaks = []
    for episodes in (4, 4, 32):
        tracemalloc.start()
        collect_dataset(toy_envs.Pictures, None, folder := f"pictures-v{len(peaks)}", episodes=episodes, num_envs=2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
    assert (minari.MinariDataset(f"{folder}/data")[0].observations == np.arange(6)[:, None, None, None]).all()


def test_a_failure_leaves_no_dataset():
    with pytest.raises(EnvError):
        collect_dataset(partial(toy_envs.Faulty, at=12), None, "data/broken-v0", episodes=5, num_envs=1)
    assert not list(Path("data").iterdir())


def assert_plays_again(folder):
    """From what is stored alone, as Minari's own docs do it."""
    dataset = minari.MinariDataset(f"{folder}/data")
    (metadata,) = dataset.storage.get_episode_metadata([1])
    env = dataset.recover_environment()
    observations = [env.reset(seed=metadata["seed"], options=metadata.get("options"))[0]]
    observations += [env.step(action)[0] for action in dataset[1].actions]
    np.testing.assert_array_equal(observations, dataset[1].observations)
    return dataset.env_spec


STACKED = [("gymnasium.wrappers.FrameStackObservation", {"stack_size": 2})]
RESHAPED = [("gymnasium.wrappers.ReshapeObservation", {"shape": (2, 2)})]
TILTED = {"reset_options": {"low": 0.1, "high": 0.15}}


@pytest.mark.parametrize(
    ("env", "options", "needs_rollspec"),
    [
        ("CartPole-v1", TILTED, False),
        (EnvRecipe("CartPole-v1", wrappers=STACKED), TILTED, False),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2), {}, False),
        (EnvRecipe("CartPole-v1", wrappers=RESHAPED), {}, True),
        (lambda: gym.make("CartPole-v1"), {"env_attrs": {"gravity": 2.0}}, True),
        (toy_envs.Particular, {"reset_options": {"walls": {3: None}}, "env_attrs": {"setting": (1,)}}, True),
    ],
)
def test_an_episode_can_be_played_again_from_the_dataset(env, options, needs_rollspec):
    collect_dataset(env, None, "again-v0", episodes=2, **options)
    assert ("rollspec" in assert_plays_again("again-v0").to_json()) == needs_rollspec


def test_a_datasets_env_takes_its_secrets_from_the_environment(monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", "s3cr3t")
    collect_dataset(toy_envs.Particular, None, "again-v0", episodes=2, reset_options={"as": "s3cr3t"})
    assert_plays_again("again-v0")
    monkeypatch.delenv("SIM_TOKEN")
    with pytest.raises(ValueError, match="Set the environment variable SIM_TOKEN"):
        assert_plays_again("again-v0")


def test_an_env_that_cannot_be_recovered_is_said():
    with pytest.warns(UserWarning, match="no env_spec.*Give an EnvRecipe"):
        collect_dataset(lambda: toy_envs.Counter(), None, "closure-v0", episodes=1)


def test_a_name_that_minari_cannot_list_gets_a_warning_with_one_that_it_can(monkeypatch):
    with pytest.warns(UserWarning, match="Name it my_data-v0"):
        collect_dataset(toy_envs.Counter, None, "elsewhere/my data", episodes=1)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("data").resolve()))
    collect_dataset(toy_envs.Counter, None, "data/team/my_data-v0", episodes=1)
    assert list(minari.list_local_datasets()) == ["team/my_data-v0"]


def test_short_episodes_are_written_together_and_in_order(monkeypatch):
    storage = minari.dataset._storages.get_minari_storage("hdf5")
    sizes, write = [], storage.update_episodes
    monkeypatch.setattr(storage, "update_episodes", lambda self, part: (sizes.append(len(part)), write(self, part)))
    collect_dataset(partial(toy_envs.Counter, length=1), None, "short-v0", episodes=260, num_envs=1)
    assert sizes == [256, 4]
    assert [episode.observations[0, 0] for episode in minari.MinariDataset("short-v0/data")] == list(
        range(0, 26000, 100)
    )


@pytest.mark.slow
def test_the_next_write_removes_what_a_killed_one_left_but_not_what_another_is_writing():
    source = """
    import os
    from rollspec.collectors import collect_dataset
    collect_dataset("CartPole-v1", None, "data/killed-v0", progress=lambda: os.kill(os.getpid(), 9))
    """
    python(script(source), code=-9, warm=True)
    (left,) = Path("data").iterdir()
    with new_output(Path("data/other.txt")) as unfinished:
        assert not left.exists()
        collect_dataset(toy_envs.Counter, None, "data/killed-v0", episodes=1)
        unfinished.touch()
    assert sorted(path.name for path in Path("data").iterdir()) == ["killed-v0", "other.txt"]
    Path("data/.unlocked.scratch").mkdir()
    with pytest.warns(UserWarning, match="unlocked.scratch seems to be left"):
        collect_dataset(toy_envs.Counter, None, "data/next-v0", episodes=1)
