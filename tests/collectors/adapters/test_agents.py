"""Several agents at once: PettingZoo's parallel envs, and TorchRL's."""

import json
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
import toy_agents
from support import SAMPLES, acts, assert_same, collect, make, take
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper, SerialEnv, VmasEnv
from torchrl.modules import MultiAgentMLP
from toy_agents import Shifts

from rollspec import compat
from rollspec.collectors import (
    EnvError,
    PolicyRunner,
    Replay,
    Rollout,
    VectorEnv,
    check,
    collect_episodes,
    evaluate,
    record_replays,
)
from rollspec.envs import without_state
from rollspec.policies import actor_critic, q_network
from rollspec.specs import SpecRegistry

SHIFTS, TAG = "toy_agents:Shifts", "mpe2.simple_tag_v4:parallel_env"
pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")


def wrapped(env):
    return PettingZooWrapper(env, use_mask=True, done_on_any=False, return_state=True)


def tag():
    from mpe2 import simple_tag_v4

    return simple_tag_v4.parallel_env(max_cycles=6)


@pytest.mark.parametrize("build", [partial(Shifts, late=False), tag])
def test_a_batch_is_what_torchrls_wrapper_gives_key_for_key(build):
    ours = collect_episodes(build, None, episodes=1)[0]
    theirs, steps = wrapped(build()), iter(ours)
    first = theirs.reset(seed=evaluate(build, None, episodes=1).seeds[0])
    theirs = theirs.rollout(
        9, lambda td: td.update(next(steps).select(*theirs.action_keys)), auto_reset=False, tensordict=first
    )
    ours = ours.exclude("collector", "is_init", ("next", "is_init"))
    assert_same(ours, theirs)
    assert all(ours[key].shape == part.shape for key, part in theirs.items(True) if key[-1] != "observation")


def test_agents_leave_and_join_in_every_mode(mode):
    with make(SHIFTS, policy_factory=actor_critic, **mode) as collector:
        batch, episode = take(collector), collector.episodes[0]
    red, after = batch["red"], batch["next", "red"]
    assert (red.shape, after.shape, batch["blue"].shape) == ((3, 12, 3), (3, 12, 3), (3, 12, 1))
    hours = torch.tensor([[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0]]).bool().T.repeat(2, 1)
    assert (red["mask"] == hours).all()
    assert (after["observation"][..., 0] - red["observation"][..., 0] == 1)[red["mask"]].all()
    assert (after["reward"][..., 0] == red["action"] * red["mask"]).all()
    ends = {name: (after[name][0, :6, :, 0] & hours[:6]).nonzero().tolist() for name in ("terminated", "truncated")}
    assert ends == {"terminated": [[3, 1], [4, 2]], "truncated": [[1, 0]]}
    assert (
        batch["next", "terminated"][0, :, 0].nonzero().tolist() == [[5], [11]] and not batch["next", "truncated"].any()
    )
    assert batch["state"][0, :6, 1].tolist() == [3, 3, 3, 3, 2, 1]
    assert episode.group_returns == {group: batch["next", group, "reward"][0, :6].sum() for group in ("red", "blue")}


def test_a_state_and_a_killed_worker_are_restored_exactly(process_mode):
    options = {"policy_factory": partial(actor_critic, recurrent="gru"), "steps": 4, "max_restarts": 1, **process_mode}
    with make(TAG, **options) as one, make(TAG, **options) as other:
        take(one, 7)
        other.load_state_dict(one.state_dict())
        os.kill(other._workers._pool.backend._workers[0]._heartbeat.pid, signal.SIGKILL)
        assert_same(take(one, 7), take(other, 7))
        assert other.stats()["restarts"] == 1


def test_an_episode_that_is_cut_off_truncates_its_agents():
    with pytest.warns(UserWarning, match="cut off"):
        last = collect_episodes(SHIFTS, None, episodes=1, max_steps=1)["next"][0, 0]
    assert last["blue", "truncated"] and last["blue", "done"] and not last["blue", "terminated"]


@pytest.mark.parametrize("fault", toy_agents.FAULTS)
def test_a_broken_contract_names_the_agent(fault):
    with pytest.raises(EnvError, match=f"env 0 .*agent 'red_1.*{fault}"):
        collect(partial(Shifts, fault=fault), num_workers=0)


class Forgetful(Shifts):
    def state(self):
        return {"t": np.float32([1 / (self.t - self.hours["blue"][1] + self.early)])}

    early = 0


def test_a_state_may_be_nested_hidden_gone_at_the_end_or_left_out():
    assert collect(Forgetful, num_workers=0)["state", "t"].shape == (3, 12, 1)
    assert "state" not in collect("pettingzoo.classic.rps_v2:parallel_env", num_workers=0)
    early = type("Early", (Forgetful,), {"early": 2})
    with pytest.raises(EnvError, match="without_state"):
        collect(early, num_workers=0)
    assert "state" not in collect(lambda: without_state(early()), num_workers=0)


def test_random_actions_have_each_agents_own_probability():
    batch = collect(SHIFTS, policy_factory=actor_critic, init_random_frames=1, num_workers=0)
    for group in ("red", "blue"):
        torch.testing.assert_close(batch[group, "action_log_prob"].exp(), torch.full(batch[group].shape, 0.5))


def test_unlike_agents_of_one_name_get_a_group_each_and_their_own_terms():
    batch = collect(toy_agents.Unlike, policy_factory=actor_critic, num_workers=0)
    assert batch["red_0"].shape == batch["red_1"].shape == (3, 12, 1) and "state" not in batch


def test_the_parts_check_and_replays_take_such_an_env():
    with VectorEnv(SHIFTS, 2, num_workers=0) as envs:
        space, runner = envs.observation_space, PolicyRunner(policy := actor_critic(envs.specs), envs.specs)
        observations, _ = envs.reset(seed=0)
        observations, rewards, *_ = envs.step(runner.act(observations))
        assert space.contains(observations) and rewards.shape == (2, 4)
    assert check(SHIFTS, steps=14, num_envs=2).ok
    (replay,) = map(Replay.read, record_replays(SHIFTS, policy, "replays", episodes=1))
    replay.write_video("shifts.gif")
    assert len(replay.actions) == 6
    with pytest.raises(ValueError, match="several agents"):
        q_network(envs.specs)
    with pytest.raises(EnvError, match="turn-based"):
        collect("mpe2.simple_tag_v4:env", num_workers=0)


def test_only_specs_with_groups_are_stored_in_the_new_version(monkeypatch):
    registry = SpecRegistry()
    specs, _ = registry.get(SHIFTS), registry.get("toy_envs:Walk")
    assert sorted(json.loads(path.read_text())["version"] for path in registry.folder.glob("*.json")) == [1, 2]
    assert specs.groups == {"red": ["red_0", "red_1", "red_2"], "blue": ["blue"]}
    assert specs.full_action_spec["red"].shape == specs.full_action_spec["red", "action"].shape == (3,)
    # The sample would be outdated beside any other PettingZoo than the one that it was written with.
    monkeypatch.setattr("rollspec.specs.store.installed_version", lambda package: None)
    (other := SpecRegistry("other")).import_file(SAMPLES / "export-v2.json")
    assert other.lookup(SHIFTS).to_dict() == specs.to_dict()


def team(group, agents, inputs, outputs, then=lambda x: x):
    torch.manual_seed(0)
    network = MultiAgentMLP(inputs, outputs, agents, centralized=True, share_params=False, num_cells=8, depth=1)

    def sized(data):
        assert data[group].shape[-1] == agents
        return data.set((group, "action"), then(data[group, "out"]))

    return TensorDictSequential(acts(network, [(group, "observation")], [(group, "out")]), sized)


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=5)


def wrapped_spread():
    return wrapped(spread())


@pytest.mark.parametrize("env", [spread, wrapped_spread])
def test_torchrls_multi_agent_mlp_acts_with_its_current_weights_in_every_mode(env, mode):
    policy = team("agent", 3, 18, 5, lambda x: x.argmax(-1))
    with make(env, policy, steps=6, **mode) as collector:
        for _ in range(2):
            batch = take(collector)
            assert batch["agent"].shape == (3, 6, 3)
            torch.testing.assert_close(batch["agent", "out"], policy(batch.clone())["agent", "out"])
            with torch.no_grad():
                for parameter in policy.parameters():
                    parameter.mul_(-1)


def vmas():
    return VmasEnv("navigation", num_envs=2, max_steps=4, n_agents=2, seed=0)


def test_vmas_works_through_a_rollout_and_the_collector():
    policy, env = team("agents", 2, 18, 2, torch.tanh), vmas()
    batch = Rollout(env, policy, seed=0).collect(6)
    assert batch["next", "agents"].shape == (2, 6, 2) and batch["next", "done"][:, 3].all()
    assert (batch["agents", "observation"][:, 1:4] == batch["next", "agents", "observation"][:, :3]).all()
    with make(vmas, policy_factory=actor_critic, num_envs=4, num_workers=2, steps=4) as collector:
        assert take(collector)["agents"].shape == (4, 4, 2) and len(collector.episodes) == 4
        assert np.isfinite(collector.episodes[0].group_returns["agents"])


@pytest.mark.parametrize("name", ["vmas", "parallel"])
def test_compat_gives_torchrls_batches(name):
    batches = []
    for kind, several in ((compat.Collector, compat.ParallelEnv), (Collector, SerialEnv)):
        env = vmas() if name == "vmas" else several(2, wrapped_spread)
        env.set_seed(0)
        policy = (
            team("agents", 2, 18, 2, torch.tanh) if name == "vmas" else team("agent", 3, 18, 5, lambda x: x.argmax(-1))
        )
        batches.append((collector := kind(env, policy, frames_per_batch=8)).next().clone())
        collector.shutdown()
    assert_same(*batches)
    assert all(batches[0][key].shape == part.shape for key, part in batches[1].items(True))


def test_two_vmas_collectors_in_one_process_do_not_disturb_each_other():
    options = {"num_envs": 2, "num_workers": 0, "steps": 4}
    with make(vmas, seed=0, **options) as alone:
        expected = take(alone, 3)
    with make(vmas, seed=0, **options) as one, make(vmas, seed=1, **options) as other:
        turns = [(take(one), take(other)) for _ in range(3)]
    assert_same(torch.cat([own for own, _ in turns], 1), expected)
    first_observations = expected["agents", "observation"][0, ::4]
    assert len(first_observations.unique(dim=0)) == 3
