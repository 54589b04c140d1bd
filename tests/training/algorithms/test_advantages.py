"""PPO's advantages are TorchRL's."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE

from rollspec.training.algorithms.advantages import Steps, generalized_advantages


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 50, 1), (2, 20, 3), (4, 1, 1)])
def test_advantages_equal_torchrls_to_the_bit(shape, dtype):
    torch.manual_seed(0)
    value, next_value = torch.randn(2, *shape, dtype=dtype)
    reward = torch.randn(shape)
    terminated = torch.rand(shape) < 0.1
    done = terminated | (torch.rand(shape) < 0.1)
    after = {"state_value": next_value, "reward": reward, "done": done, "terminated": terminated}
    batch = TensorDict({"state_value": value, "next": after}, shape[:2], names=[None, "time"])
    expected = GAE(gamma=0.99, lmbda=0.95, value_network=None, vectorized=False)(batch)["advantage"]
    found = generalized_advantages(Steps(value, next_value, reward, done, terminated), gamma=0.99, lmbda=0.95)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
