"""`run.json` gives the commands what the run itself was given."""

import argparse
from pathlib import Path

import numpy as np
from support import make

from rollspec.cli.stored_run import StoredRun
from rollspec.policies import actor_critic
from rollspec.training import PPO, train

TYPED = {"start": (0, 1), "walls": {3: [2]}, "gravity": np.float32(0.1), "empty": np.zeros((0, 3)), "map": Path("a")}


def test_reset_options_and_an_evaluations_attributes_keep_their_types():
    evaluation = {"episodes": 1, "final_episodes": 0, "env_attrs": {"pay": np.float32(2)}}
    options = {"policy_factory": actor_critic, "total_frames": 36, "num_workers": 0, "reset_options": TYPED}
    with make("toy_envs:Counter", **options) as collector:
        train(collector, PPO, "run", evaluation=evaluation, replays={"count": 0}, progress=False)
    setup = StoredRun("run", "latest").play_setup(argparse.Namespace(env=None, set=[], opponent=None))
    assert repr(setup.reset_options) == repr(TYPED) and repr(setup.env_attrs) == repr(evaluation["env_attrs"])
