"""Gymnasium vector envs that take and give torch tensors."""

import gymnasium as gym
import pytest
import torch
from support import collect, python, script
from toy_simulators import LONG, SHORT, TensorClocks

from rollspec.collectors import EnvError, Rollout
from rollspec.specs import EnvRecipe

OBSERVATION = ("observation", "policy")


def test_a_batch_has_the_true_final_observations():
    batch = collect(EnvRecipe(TensorClocks, batched=True), num_envs=4, num_workers=0)
    assert torch.equal(batch["next", *OBSERVATION][..., 0], batch[OBSERVATION][..., 0] + 1)
    assert batch["next", "truncated"][:2].sum((1, 2)).tolist() == [12 // SHORT, 12 // LONG]


def test_a_lost_final_observation_is_refused_unless_the_one_before_may_stand_for_it():
    arguments = {"kwargs": {"final_obs": False}, "batched": True}
    wrapper = "rollspec.envs.ApproximateFinalObservation"
    with pytest.raises(EnvError, match=f"final observation is lost.*{wrapper}"):
        collect(EnvRecipe(TensorClocks, **arguments), num_workers=0)
    batch = collect(EnvRecipe(TensorClocks, wrappers=[wrapper], **arguments), num_workers=0)
    done = batch["next", "done"][..., 0]
    assert done.any() and torch.equal(batch["next", *OBSERVATION][done], batch[OBSERVATION][done])
    assert torch.equal(batch["next", *OBSERVATION][~done][:, 0], batch[OBSERVATION][~done][:, 0] + 1)


def test_an_env_that_gives_tensors_but_takes_only_arrays_gets_arrays():
    class TakesArrays(gym.vector.VectorWrapper):
        def step(self, actions):
            return self.env.step(torch.from_numpy(actions))

    assert Rollout(TakesArrays(TensorClocks(2)), seed=0).collect(4)["next", "reward"].sum() == 8


ON_A_STAND_IN = """
import pytest, torch
from stand_in_device import DEVICE, OnDevice, uploads
from support import acts, assert_same, make, take
from toy_simulators import TensorClocks
from rollspec.collectors import BatchedSimulator, EnvError, Rollout, evaluate
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe

downloads = set()
to_numpy = OnDevice.numpy
OnDevice.numpy = lambda self, force=False: downloads.add((self.shape, self.dtype)) or to_numpy(self, force)

for continuous in (False, True):
    def recipe(device):
        return EnvRecipe(TensorClocks, kwargs={"device": device, "continuous": continuous}, batched=True)

    options = {"policy_factory": actor_critic, "num_envs": 4, "num_workers": 0, "exploration_type": "deterministic"}
    with make(recipe(str(DEVICE)), device=DEVICE, **options) as collector:
        collector.policy
        collector.set_seed(0)  # This builds the env again.
        downloads.clear()
        batch = take(collector)
        assert all(value.device == DEVICE for value in batch.values(True, True))
        with BatchedSimulator(recipe(str(DEVICE)), 4) as simulator:
            print(evaluate(simulator, collector.policy, episodes=4).lengths.sum())
        # Only the rewards, the flags and the info's steps have come to the host. No observation has, and no box.
        assert downloads == {((4,), torch.float32), ((4,), torch.bool), ((4,), torch.int64)}, downloads
    with make(recipe("cpu"), **options) as collector:
        expected = take(collector)
    assert_same(batch.select("observation", "next").cpu(), expected.select("observation", "next"))

env = TensorClocks(4, DEVICE, continuous=True)
far_out = acts(lambda x: x[:, :1].expand(4, 3) + 5, in_keys=[("observation", "policy")])
Rollout(env, far_out, device=DEVICE).collect(1)
assert (env.actions[0].cpu() == 0.1).all()

env = TensorClocks(4, DEVICE)
env.clocks.steps = env.clocks.steps.int()  # So that any int64 on the host would be an action.
rollout = Rollout(env, acts(lambda x: (x[:, 0] >= 0).long(), in_keys=[("observation", "policy")]), device=DEVICE)
downloads.clear()
uploads.clear()
rollout.collect(1)
assert (env.actions[0].cpu() == 2).all() and ((4,), torch.int64) not in downloads
assert uploads.count(4 * 8) == 1, uploads  # Those are the trajectory ids. Observations and actions have that size too.
rollout.policy = acts(lambda x: x[:, 0].long() + 7, in_keys=[("observation", "policy")])
with pytest.raises(ValueError, match="the action spec has indices from 0 to 1"):
    rollout.collect(1)
env.clocks.observe = lambda: env.buffer / 0 * 0
with pytest.raises(EnvError, match="holds NaN"):
    Rollout(env, device=DEVICE).collect(1)
"""


def test_observations_and_actions_stay_on_the_envs_device():
    assert python(script(ON_A_STAND_IN), warm=True).stdout.split() == [str(2 * (SHORT + LONG))] * 2
