"""The sizes that a config can take from an env's specs."""

import json
from pathlib import Path

import pytest
from gymnasium import spaces
from support import script
from toy_envs import box

from rollspec.cli import main
from rollspec.specs import EnvSpecs


def test_sizes_are_those_of_a_networks_input_and_output():
    seen = spaces.Dict(x=box(2, 3), level=spaces.Discrete(4), action_mask=spaces.MultiBinary(5), word=spaces.Text(3))
    specs = EnvSpecs(seen, spaces.MultiDiscrete([2, 3]))
    assert (specs.observation_size(), specs.observation_size("x"), specs.action_size()) == (10, 6, 5)
    with pytest.raises(ValueError, match=r"observation\.level"):
        specs.observation_size("y")


def test_a_users_network_gets_its_sizes_from_the_registry_and_its_weights_from_the_seed(capsys):
    Path("mine/policy").mkdir(parents=True)
    code = """
        from rollspec.policies import actor_critic

        def factory(specs, layer):
            print("layer", tuple(layer.weight.shape), layer.weight.sum().item())
            return actor_critic(specs)
    """
    script(code, "mine/sized.py")
    sizes = {"in_features": "${rollspec.observation_size:${env}}", "out_features": "${rollspec.action_size:Acrobot-v1}"}
    config = {"_target_": "sized.factory", "layer": {"_target_": "torch.nn.Linear", **sizes}}
    Path("mine/policy/sized.yaml").write_text(json.dumps(config))
    short = ["total_frames=256", "collector.num_workers=0", "eval.episodes=0", "eval.final_episodes=0", "algo.epochs=1"]
    for _ in range(2):
        main(["train", "-cd", "mine", "policy=sized", "replays.count=0", *short])
    one, other = (line for line in capsys.readouterr().out.splitlines() if line.startswith("layer"))
    assert one == other and "(3, 4)" in one
