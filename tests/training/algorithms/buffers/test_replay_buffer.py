"""The replay buffer, beside a plain list of rows."""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, make, run, take

from rollspec.policies import q_network
from rollspec.training import DQN
from rollspec.training.algorithms.buffers import column
from rollspec.training.algorithms.buffers.transition_storage import TransitionStorage

OBSERVATION, FOLLOWING = ("observation",), ("next", "observation")


@given(
    st.integers(1, 40),
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 6), st.sampled_from([None, 0, -3, 7])), max_size=12),
    st.sampled_from([np.uint16, np.float32, bool]),
)
def test_any_batches_come_back_as_they_went_in_also_through_a_state(capacity, batches, dtype):
    rng, buffer, rows, last = np.random.default_rng(0), TransitionStorage([OBSERVATION], capacity), [], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column, "_BLOCK_BYTES", 16)
        for envs, steps, resize in batches:
            seen = rng.integers(0, 9, (envs, steps + 1, 2)).astype(dtype)
            seen[:, 0] = last.get(envs, seen[:, 0])
            following = np.where(rng.random((envs, steps, 1)) < 0.2, dtype(1), seen[:, 1:])
            last, ids = {envs: seen[:, -1]}, len(rows) + np.arange(envs * steps) + (rows[0][0] if rows else 0)
            values = {("id",): ids, OBSERVATION: seen[:, :-1].reshape(-1, 2), FOLLOWING: following.reshape(-1, 2)}
            state, old = buffer.state_dict(), buffer
            if resize is not None:
                buffer = TransitionStorage([OBSERVATION], max(1, buffer.capacity + resize))
                buffer.load_state_dict(state)
                old.extend({key: np.zeros_like(value) for key, value in values.items()}, envs)  # which shares memory
            buffer.extend(values, envs)
            rows = [*rows, *zip(*(value.tolist() for value in values.values()), strict=True)][-buffer.capacity :]
            assert (
                sorted(zip(*(v.tolist() for v in buffer.read(np.arange(buffer.count)).values()), strict=True)) == rows
            )


def test_each_observation_is_stored_once_and_saving_and_loading_copy_none():
    with make(partial(toy_envs.Pictures, 40), policy_factory=q_network, steps=500, num_workers=0) as collector:
        collector.set_env_attr("length", 100)
        dqn, other = (DQN(collector.policy, collector.specs, learning_starts=10**6) for _ in range(2))
        for _ in range(3):
            dqn.update(take(collector), 0)
    tracemalloc.start()
    other.load_state_dict(state := dqn.state_dict())
    peak, size = tracemalloc.get_traced_memory()[1], 4500 * 40 * 40 * 3
    tracemalloc.stop()
    torch.save(state["replay"], "replay.pt")
    assert peak < 0.1 * size and size < Path("replay.pt").stat().st_size < 1.05 * size


def test_best_pt_has_no_buffer():
    run(factory=partial(q_network, hidden_sizes=[4]), algorithm=DQN)
    assert torch.load("run/checkpoints/best.pt")["algorithm"]["replay"].keys() == {"frames"}


def test_a_buffer_of_version_1_opens_whole():
    stored = torch.load(SAMPLES / "dqn-v1.pt", weights_only=True)
    with make("CartPole-v1", policy_factory=partial(q_network, hidden_sizes=[4]), num_workers=0) as collector:
        dqn = DQN(collector.policy, collector.specs, buffer_size=50)
    dqn.load_state_dict(stored)
    found, rows = dqn.replay_buffer._storage.read(np.arange(50)), stored["replay"]["transitions"]
    oldest_first = np.roll(np.arange(50), -(stored["replay"]["frames"] % 50))
    assert (found[FOLLOWING] == rows["next"]["observation"].numpy()[oldest_first]).all()
    assert (found["action",] == rows["action"].numpy()[oldest_first]).all()
