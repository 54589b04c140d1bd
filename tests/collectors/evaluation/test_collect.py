"""Whole episodes, as a batch and as a Minari dataset."""

import tracemalloc
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
import torch
import toy_envs
from support import make, run, take
from tensordict import TensorDict
from torchrl.data.datasets import MinariExperienceReplay

from rollspec.cli import main
from rollspec.collectors import EnvError, collect_dataset, collect_episodes, evaluate
from rollspec.policies import actor_critic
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
    collect_dataset(toy_envs.Worded, None, "words", episodes=1)
    assert minari.MinariDataset("words/data")[0].observations["word"] == [f"t{t}" for t in range(6)]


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
    main(["collect", *env, "--random", "--episodes", "3", "-o", "random"])
    for episode in minari.MinariDataset("random/data"):
        assert episode.infos["action_mask"][np.arange(4), episode.actions].all()
    with pytest.raises(SystemExit, match="exists already"):
        main(["collect", *env, "--random", "-o", "random"])


def test_pictures_are_exact_and_memory_does_not_grow_with_the_episodes():
    peaks = []
    for episodes in (4, 4, 32):
        tracemalloc.start()
        collect_dataset(toy_envs.Pictures, None, folder := f"pictures{len(peaks)}", episodes=episodes, num_envs=2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
    assert (minari.MinariDataset(f"{folder}/data")[0].observations == np.arange(6)[:, None, None, None]).all()


def test_a_failure_leaves_no_dataset():
    with pytest.raises(EnvError):
        collect_dataset(partial(toy_envs.Faulty, at=12), None, "data/broken", episodes=5, num_envs=1)
    assert not list(Path("data").iterdir())
