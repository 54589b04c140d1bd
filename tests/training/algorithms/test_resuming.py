"""Each option of an algorithm resumes to the bit. The buffers have wrapped by then."""

from functools import partial

import pytest
import torch
from support import At, rows, run

from rollspec.policies import actor_critic, deterministic_actor_critic, q_network, soft_actor_critic
from rollspec.training import DQN, PPO, SAC, TD3, HindsightBuffer, PrioritizedBuffer
from rollspec.training.algorithms.off_policy import state_for_best_checkpoint

SMALL = {"buffer_size": 50, "minibatch_size": 8, "learning_starts": 0, "updates_per_frame": 0.11, "n_steps": 3}
WARM_UP = {"lr": {"kind": "cosine", "warmup": 0.3, "end": 1e-4}, "gamma": lambda done: 1 - done / 2}


@pytest.mark.filterwarnings("error:.*runs plainly")
@pytest.mark.parametrize(
    ("env", "factory", "algorithm"),
    [
        ("rollspec.envs.BitFlip", q_network, partial(DQN, buffer=HindsightBuffer, schedules=WARM_UP, **SMALL)),
        (
            "Pendulum-v1",
            partial(deterministic_actor_critic, normalize_observations=True),
            partial(TD3, buffer=PrioritizedBuffer, **SMALL),
        ),
        pytest.param(
            "Pendulum-v1", soft_actor_critic, partial(SAC, buffer=PrioritizedBuffer, **SMALL), marks=pytest.mark.slow
        ),
        ("CartPole-v1", actor_critic, partial(PPO, lr=0.05, epochs=3, target_kl=1e-3, compile=False)),
    ],
    ids=["hindsight", "td3", "sac", "target_kl"],
)
def test_a_broken_run_ends_with_the_weights_of_a_whole_one(env, factory, algorithm):
    options = {"env": env, "factory": partial(factory, hidden_sizes=[4]), "algorithm": algorithm, "batches": 4}
    options["evaluation"] = {"episodes": 0, "final_episodes": 0}
    run("whole", **options)
    with pytest.raises(ZeroDivisionError):
        run("parts", callbacks=[At(96, lambda: 1 / 0)], **options)
    run("parts", resume=True, **options)

    whole, parts = (torch.load(f"{name}/checkpoints/{128:012}.pt")["algorithm"] for name in ("whole", "parts"))
    torch.testing.assert_close(whole["loss"], parts["loss"], rtol=0, atol=0)
    assert state_for_best_checkpoint(whole).get("replay", {"frames": 128}) == {"frames": 128}
    assert [row["lr"] for row in rows("whole/metrics.csv")] == [row["lr"] for row in rows("parts/metrics.csv")]
