"""Training in a real Jupyter kernel."""

import os
import re

import pytest
from jupyter_client import KernelManager

DEFINE = """
import gymnasium as gym, numpy as np, rollspec, torch

class Room(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = 0, 0
        return np.float32([0]), {}

    def step(self, action):
        self.position += 2 * int(action) - 1
        self.steps += 1
        return np.float32([self.position]), float(action), False, self.steps == 8, {}

class Encoder(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 4)

class StopWhenSolved:
    def after_evaluation(self, progress, metrics):
        if metrics["eval_return_mean"] == 8:
            progress.stop()

def train(**options):
    overrides = {"algo.epochs": 4, "policy.encoder": Encoder, "checkpoint.every": 1024, "eval.final_episodes": 2}
    return rollspec.train(Room, "ppo", "runs/room", total_frames=10**6, resume="auto", overrides=overrides, **options)
"""


def execute(kernel, client, code, interrupt_at=None):
    """Return what the cell has printed, and the name of its error if it has one."""
    printed = []

    def on_output(message):
        nonlocal interrupt_at
        printed.append(message["content"].get("text", ""))
        if interrupt_at and re.search(interrupt_at, printed[-1]):
            interrupt_at = None
            kernel.interrupt_kernel()

    reply = client.execute_interactive(code, output_hook=on_output, timeout=200, stop_on_error=False)
    return "".join(printed), reply["content"].get("ename")


@pytest.mark.slow
def test_a_notebook_trains_on_its_own_classes_through_an_interrupt():
    kernel = KernelManager(transport="ipc")
    kernel.start_kernel(env={**os.environ, "IPYTHONDIR": os.path.abspath("ipython")})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert execute(kernel, client, DEFINE) == ("", None)

        printed, error = execute(kernel, client, "train()", interrupt_at=r"return \d")
        assert error == "KeyboardInterrupt" and 'resume="auto"' in printed
        assert "\r" in printed and "/1,000,192 frames" in printed
        assert "import the env Room" in printed and "import Encoder" in printed

        printed, error = execute(kernel, client, "print(train(callbacks=[StopWhenSolved()]))")
        assert error is None and "'stopped_early': True" in printed and "failed" not in printed

        code = "run = rollspec.load('runs/room'); print(run.act(np.float32([0])), run.evaluate(2).returns)"
        assert execute(kernel, client, code) == ("1 [8. 8.]\n", None)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
