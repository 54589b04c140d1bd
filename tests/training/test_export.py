"""Exported policies, run on real episodes in a process that cannot import rollspec."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from support import acts, make, python, run, script, take

from rollspec.cli import main
from rollspec.collectors import PolicyRunner, VectorEnv
from rollspec.policies import actor_critic, q_network, soft_actor_critic
from rollspec.specs import EnvSpecs
from rollspec.training import export_policy

MIXED = spaces.Dict(
    picture=spaces.Box(0, 255, (36, 36, 3), np.uint8),
    level=spaces.Discrete(3, start=2),
    pair=spaces.Tuple([spaces.Box(-9, 9, (2,), np.float64), spaces.MultiBinary(2)]),
)


class Sampled(toy_envs.Counter):
    def __init__(self, observation_space, action_space):
        super().__init__(9)
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self):
        return self.observation_space.sample()


def users(specs):
    return acts(torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))).eval()


remembering = partial(actor_critic, recurrent="lstm", previous_action=True, normalize_observations=True)
CASES = {
    "dict, image, lstm, clipped": (partial(Sampled, MIXED, spaces.Box(-0.1, 0.1, (2,), np.float64)), remembering),
    "mask in info, gru": (partial(toy_envs.Masked, multi=True), partial(actor_critic, recurrent="gru")),
    "mask in observation, q": (partial(toy_envs.Masked, "observation"), q_network),
    "stacked frames, shifted": (
        partial(Sampled, spaces.Box(0, 255, (4, 36, 36), np.uint8), spaces.Discrete(4, start=-2)),
        q_network,
    ),
    "sac": ("Pendulum-v1", soft_actor_critic),
    "binary": (partial(Sampled, toy_envs.box(2), spaces.MultiBinary(3)), actor_critic),
    "a user's": (partial(Sampled, toy_envs.box(2), spaces.Box(-1, 1, (1,))), users),
}
ALONE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["rollspec", "tensordict", "torchrl", "gymnasium"]))
import numpy as np, onnxruntime, torch
from torch.utils._pytree import tree_leaves, tree_map

for name, steps in pickle.load(open("steps", "rb")).items():
    session, module = onnxruntime.InferenceSession(f"{name}.onnx"), torch.export.load(f"{name}.pt2").module()
    inputs = session.get_inputs()
    by_onnx = lambda *given: session.run(None, dict(zip([i.name for i in inputs], tree_leaves(given), strict=True)))
    by_torch = lambda *given: [t.numpy(force=True) for t in tree_leaves(module(*tree_map(torch.from_numpy, given)))]
    for call in (by_onnx, by_torch):
        state = [np.zeros((5, *i.shape[1:]), np.float32) for i in inputs[len(tree_leaves(steps[0][0])) :]]
        for given, expected in steps:
            action, *state = call(*given, *state)
            np.testing.assert_allclose(action, expected, atol=1e-5, strict=True, err_msg=name)
    print(name)
"""


@pytest.mark.slow
def test_every_built_in_policy_acts_alike_in_onnxruntime_and_in_torch_alone():
    steps = {}
    for name, (env, factory) in CASES.items():
        with make(env, policy_factory=factory, num_workers=0) as collector:
            policy = collector.policy
            if factory is remembering:
                policy.update_normalization(take(collector))
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter.add_(0.03 * torch.randn_like(parameter))
        for suffix in ("onnx", "pt2"):
            export_policy(policy, collector.specs, f"{name}.{suffix}")
        with VectorEnv(env, 5, num_workers=0) as envs:
            runner, (observations, infos), steps[name] = PolicyRunner(policy, envs.specs), envs.reset(seed=0), []
            for _ in range(3):
                actions = runner.act(observations, action_mask=(mask := infos.get("action_mask")))
                steps[name].append(((observations, *([] if mask is None else [mask.astype(bool)])), actions))
                observations, *_, infos = envs.step(actions)
    Path("steps").write_bytes(pickle.dumps(steps))
    assert python(script(ALONE)).stdout.splitlines() == list(CASES)


class Odd(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, observation):
        self.calls += 1
        return self.function(self, observation)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "cannot be exported"),
        (lambda _, x: torch.stack(list(x)), "fixes the batch size"),
        (lambda _, x: x + torch.rand_like(x), "differs from the policy's"),
        (lambda self, x: x + self.calls, "differs from the policy's"),
    ],
)
def test_a_policy_that_cannot_be_exported_leaves_no_file(function, message):
    with pytest.raises(ValueError, match=message):
        export_policy(acts(Odd(function)), EnvSpecs(toy_envs.box(1), toy_envs.box(1)), "out/policy.pt2")
    assert not list(Path("out").iterdir())


def test_the_command_exports_a_run_and_writes_over_nothing(capsys):
    run(batches=1)
    main(["export", "run", "-o", "policy.pt2"])
    assert "maps observation to action" in capsys.readouterr().out
    before = Path("policy.pt2").read_bytes()
    for name, message in [("policy.pt2", "exists already"), ("policy.pt", "an .onnx or a .pt2")]:
        with pytest.raises(SystemExit, match=message):
            main(["export", "run", "-o", name])
    assert Path("policy.pt2").read_bytes() == before


@pytest.mark.slow
def test_a_pt2_whose_write_fails_raises_and_leaves_no_file():
    source = """
    import resource, signal, torch, toy_envs
    from support import acts
    from rollspec.specs import EnvSpecs
    from rollspec.training import export_policy
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    try:
        export_policy(acts(torch.nn.Linear(1, 1)), EnvSpecs(toy_envs.box(1), toy_envs.box(1)), "out/policy.pt2")
    except OSError as error:
        print(error)
    """
    assert "File too large" in python(script(source), warm=True).stdout
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("name", ["policy.pt2", pytest.param("policy.onnx", marks=pytest.mark.slow)])
def test_an_export_holds_no_path_of_its_authors(name):
    export_policy(acts(Odd(lambda _, x: x.tanh())), EnvSpecs(toy_envs.box(1), toy_envs.box(1)), name)
    content = Path(name).read_bytes()
    assert b"tanh" in content.lower() and b".py" not in content.replace(b".pytree", b"")
