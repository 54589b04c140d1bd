"""What a collector gets of a built-in policy. A fault here changes no result, and only makes collecting slow."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from support import python, script
from toy_envs import box

from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.specs import EnvSpecs, SpecRegistry

MIXED = spaces.Dict(picture=spaces.Box(0, 255, (8, 8, 3), np.uint8), place=spaces.Discrete(3), speed=box(2))


@pytest.fixture
def policies():
    """Among them they have every class of encoder, recurrent core, MLP and head."""
    factories_and_specs = [
        (partial(actor_critic, recurrent="lstm", normalize_observations=True), EnvSpecs(MIXED, box(2))),
        (partial(actor_critic, recurrent="gru"), EnvSpecs(box(2), spaces.MultiBinary(2))),
        (partial(actor_critic, score_rows=True), EnvSpecs(spaces.Box(0, 1, (3, 2)), spaces.Discrete(3))),
        (q_network, EnvSpecs(box(2), spaces.Discrete(3))),
        (soft_actor_critic, EnvSpecs(box(2), spaces.Box(-1, 1, (2,)))),
        (actor_critic, SpecRegistry().get("toy_agents:Shifts")),
    ]
    return [factory(specs) for factory, specs in factories_and_specs]


def test_every_built_in_policy_hands_over_its_network(policies):
    for policy in policies:
        assert policy.acting_network() is policy.network


def test_unpickling_a_network_imports_neither_tensordict_nor_torchrl(policies):
    Path("networks.pickle").write_bytes(pickle.dumps([policy.network for policy in policies]))
    source = """
    import pickle
    import sys
    from pathlib import Path

    for network in pickle.loads(Path("networks.pickle").read_bytes()):
        network.inference_fn(greedy=False)
    print("tensordict" in sys.modules, "torchrl" in sys.modules)
    """
    assert python(script(source)).stdout == "False False\n"
