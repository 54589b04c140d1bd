"""Building a collector before its policy, talking to its envs, and closing it."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import toy_envs
from support import collect, gone, make, python, script, start, take, wait_until
from torchrl.collectors import BaseCollector
from toy_envs import Counter

from rollspec.collectors import EnvError, MultiSyncCollector
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecMismatchError, SpecRegistry


def test_n_envs_cost_n_constructions_cold_or_warm(mode):
    recipe = EnvRecipe("toy_envs:Counter", kwargs={"log": "built"})
    for expected in (5, 10):
        collect(recipe, policy_factory=actor_critic, num_envs=5, **mode)
        pids = Path("built").read_text().split()
        assert len(pids) == expected and (str(os.getpid()) in pids) == (mode["num_workers"] == 0)
        assert SpecRegistry().lookup(recipe) is not None


def test_on_a_hit_the_policy_exists_before_any_env_does(mode):
    def gated():
        while not Path("gate").exists():
            time.sleep(0.01)
        return Counter()

    SpecRegistry().register("gated", gated)
    Path("gate").touch()
    SpecRegistry().get("gated")
    Path("gate").unlink()
    with make("gated", policy_factory=actor_critic, **mode) as collector:
        assert collector.policy.actor is not None
        Path("gate").touch()
        assert "action_log_prob" in take(collector)


def test_the_factory_runs_once_here_on_first_need(mode):
    calls = []

    def factory(specs):
        calls.append((os.getpid(), specs))
        return actor_critic(specs)

    with make(Counter, policy_factory=factory, **mode) as collector:
        assert collector.specs and not calls
        take(collector, 2)
        assert collector.policy is collector.policy
        assert calls == [(os.getpid(), collector.specs)]


def test_total_frames_rounds_up_and_iterating_again_continues():
    with make(Counter, total_frames=100, num_workers=0) as collector:
        assert isinstance(collector, BaseCollector) and len(collector) == 3
        take(collector)
        rest = list(collector)
        assert len(rest) == 2 and rest[0]["observation"][0, 0] == 202 and not list(collector)
        assert collector.stats()["frames"] == 108
    collector.shutdown()
    with pytest.raises(RuntimeError, match="closed"):
        collector.call_env("pid")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"env": "CartPol-v1"}, EnvError, "Did you mean"),
        ({"env": Counter()}, TypeError, "function that builds it"),
        ({"env": [Counter] * 2}, ValueError, "list holds 2"),
        ({"env": partial(toy_envs.counters, 2)}, EnvError, "batched=True"),
        ({"frames_per_batch": 10}, ValueError, "Use 9 or 12"),
        ({"frames_per_batch": 3 * 10**12}, MemoryError, "Lower frames_per_batch"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"inference": "centre"}, ValueError, "'central'"),
        ({"device": "gpu"}, ValueError, "'cuda:0'"),
        ({"policy": print, "policy_factory": actor_critic}, ValueError, "not both"),
        ({"env": EnvRecipe("CartPole-v1", isolated=True), "num_workers": 0}, ValueError, "isolated"),
    ],
)
def test_a_mistake_gets_one_clear_message_from_the_constructor(options, kind, message):
    with pytest.raises(kind, match=message):
        MultiSyncCollector(**{"env": Counter, "num_envs": 3, "frames_per_batch": 6, **options})


def test_envs_that_disagree_raise_and_write_nothing(mode):
    recipes = [EnvRecipe("toy_envs:Sized", kwargs={"high": high}) for high in (1, 1, 1.000001)]
    with pytest.raises(SpecMismatchError, match=r"(?s)env 2.*observation_space.high"):
        collect(recipes, **mode)
    assert not SpecRegistry().folder.exists()


@pytest.mark.parametrize("used", [False, True])
def test_a_stale_entry_is_replaced(mode, used, monkeypatch):
    SpecRegistry().get("toy_envs:Sized")
    monkeypatch.setenv("TOY_SIZE", "2")
    with make("toy_envs:Sized", policy_factory=actor_critic, **mode) as collector:
        if used:
            assert collector.policy
            with pytest.raises(SpecMismatchError, match=r"shape: \[1\] against \[2\]"):
                take(collector)
        else:
            with pytest.warns(UserWarning, match="stale"):
                assert take(collector)["observation"].shape[-1] == 2
    assert SpecRegistry().lookup("toy_envs:Sized").observation_space.shape == (2,)


def test_attributes_and_methods_through_wrappers(mode):
    with make(lambda: gym.wrappers.TimeLimit(Counter(), 99), **mode) as collector:
        collector.set_env_attr("pay", 2.0)
        collector.set_env_attr("pay", 3.0, indices=[2])
        assert take(collector)["next", "reward"][:, 0, 0].tolist() == [2, 2, 3]
        assert collector.call_env("divide", 6, by=3, indices=[2, 0]) == [2, 2]
        assert collector.call_env("pay", indices=[2, 0]) == [3, 2]
        with pytest.raises(AttributeError, match="Did you mean 'pay'"):
            collector.set_env_attr("payy", 1)
        with pytest.raises(EnvError, match=r"(?s)env 1 .*divide\(\).*ZeroDivisionError"):
            collector.call_env("divide", 1, by=0, indices=[1])
        with pytest.raises(ValueError, match="below num_envs"):
            collector.call_env("pid", indices=[3])
        assert take(collector)["next", "reward"][:, 0, 0].tolist() == [2, 2, 3]


def test_a_name_that_one_env_lacks_changes_none(mode):
    with make([toy_envs.Faulty, toy_envs.Faulty, Counter], **mode) as collector:
        with pytest.raises(AttributeError, match="env 2"):
            collector.set_env_attr("at", 50)
        assert collector.call_env("at", indices=[0, 1]) == [3, 3]


def test_a_recipes_variables_reach_its_envs_and_not_the_caller():
    for workers in (0, 1):
        with make(
            EnvRecipe("toy_envs:Counter", environ={"TOY": 1}), num_workers=workers, inference="central"
        ) as collector:
            assert collector.call_env("variable", "TOY") == ["1"] * 3 and "TOY" not in os.environ


def test_isolated_envs_have_a_torch_free_process_each():
    with make(EnvRecipe("toy_envs:Counter", isolated=True), policy_factory=actor_critic, num_envs=5) as collector:
        take(collector)
        assert len(set(collector.call_env("pid"))) == 5 and not any(collector.call_env("has_torch"))


def test_a_paused_learner_is_no_fault_and_idle_workers_use_no_cpu(process_mode):
    with make(Counter, step_timeout=1, **process_mode) as collector:
        take(collector)
        workers = [psutil.Process(pid) for pid in collector.call_env("pid")]
        before = [sum(worker.cpu_times()[:2]) for worker in workers]
        time.sleep(1.5)
        assert [sum(worker.cpu_times()[:2]) for worker in workers] == pytest.approx(before, abs=0.03)
        assert take(collector)["observation"][0, 0] == 202


def test_an_envs_own_child_process_works_and_ends_with_it(process_mode):
    with make(toy_envs.Parent, **process_mode) as collector:
        take(collector)
        family = [psutil.Process(pid) for pid in collector.call_env("child") + collector.call_env("pid")]
    wait_until(lambda: all(map(gone, family)), 2)


def test_a_detached_child_of_a_dead_worker_ends_with_the_collector():
    recipe = EnvRecipe("toy_envs:Parent", kwargs={"detached": True}, environ={"OWN_TEMPLATE": 1})
    with make(recipe, num_envs=1, inference="central") as collector:
        child = psutil.Process(collector.call_env("child")[0])
        os.kill(collector.call_env("pid")[0], signal.SIGKILL)
        with pytest.raises(EnvError):
            take(collector)
    wait_until(lambda: gone(child), 2)


@pytest.mark.slow
def test_an_env_that_brings_torch_to_a_torch_free_worker_repeats(monkeypatch, tmp_path):
    script(
        "import torch, toy_envs\nclass Env(toy_envs.Counter):\n def observe(self): return torch.rand(1)", "torchy.py"
    )
    monkeypatch.syspath_prepend(tmp_path)
    one, other = (collect("torchy:Env", num_envs=1, inference="central")["observation"] for _ in range(2))
    assert (one == other).all()


def test_closing_closes_the_envs(mode):
    class Tidy(Counter):
        def close(self):
            Path(f"closed-{os.getpid()}-{id(self)}").touch()

    collect(Tidy, **mode)
    assert len(list(Path().glob("closed-*"))) == 3


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_leaves_nothing():
    source = """
    import gymnasium as gym, psutil, torch, toy_envs
    from tensordict.nn import TensorDictModule
    from rollspec.collectors import MultiSyncCollector
    from rollspec.specs import EnvRecipe, SpecRegistry
    print("once")
    class Mine(toy_envs.Counter): pass
    class Double(gym.RewardWrapper):
        def reward(self, reward): return 2 * reward
    class Ones(torch.nn.Module):
        def forward(self, x): return torch.ones(len(x), dtype=torch.long)
    gym.register("Mine-v0", Mine)
    gym.register("Named-v0", "__main__:Mine")
    envs = [Mine, "Mine-v0", "Named-v0", lambda: gym.make("Mine-v0"), EnvRecipe(Mine, wrappers=[Double])]
    SpecRegistry().get("Mine-v0")
    before = torch.get_num_threads(), psutil.Process().num_fds()
    for inference in ("central", "workers"):
        policy = TensorDictModule(Ones(), ["observation"], ["action"])
        with MultiSyncCollector(envs, policy, frames_per_batch=10, num_workers=2, inference=inference) as collector:
            batch = next(iter(collector))
        print(batch["action"].sum().item(), batch["next", "reward"].sum().item())
    print(psutil.Process().children(recursive=True), before == (torch.get_num_threads(), psutil.Process().num_fds()))
    """
    assert python(script(source)).stdout.splitlines() == ["once", "10 12.0", "10 12.0", "[] True"]


@pytest.mark.parametrize("ending", ["Ctrl-C", "kill", "no close"])
def test_everything_ends_with_the_caller_even_while_an_env_is_stuck(process_mode, ending):
    source = f"""
    import sys, toy_envs
    from rollspec.collectors import MultiSyncCollector
    from rollspec.policies import actor_critic
    envs = [toy_envs.Parent, lambda: toy_envs.Faulty("hang", at=3, once="stuck")]
    collector = MultiSyncCollector(envs, policy_factory=actor_critic, frames_per_batch=2, **{process_mode})
    for batch in collector:
        if {ending == "no close"}:
            open("stuck", "w").close()
            input()
            break
    """
    shared_files = set(Path("/dev/shm").glob("*rollspec*"))
    caller = start(script(source), warm=True, start_new_session=True)
    wait_until(Path("stuck").exists)
    family = caller.children(recursive=True)
    assert len(family) == 4
    if ending == "no close":
        caller.stdin.write("\n")
        caller.stdin.flush()
    else:
        os.killpg(caller.pid, signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
    wait_until(lambda: all(map(gone, family)), 2)
    caller.communicate()
    assert set(Path("/dev/shm").glob("*rollspec*")) == shared_files
