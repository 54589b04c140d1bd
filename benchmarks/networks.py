"""The peers' network: a 64x64 tanh MLP, or the Nature CNN in the quicker channels-last layout."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.images, self.continuous = not workload.inputs, workload.continuous
        if self.images:
            layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(True), nn.Conv2d(32, 64, 4, 2), nn.ReLU(True)]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(True)]
        else:
            layers = [nn.Linear(workload.inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
        self.layers = nn.Sequential(*layers, nn.Linear(512 if self.images else 64, workload.outputs))
        self.layers.to(memory_format=torch.channels_last)
        self.log_scale = nn.Parameter(torch.zeros(workload.outputs))

    def forward(self, observation):
        if self.images:
            output = self.layers(observation.contiguous(memory_format=torch.channels_last) / 255)
        else:
            output = self.layers(observation.float())
        return (output, self.log_scale.exp().expand_as(output)) if self.continuous else output

    def sample(self, observation):
        """An action and its log-probability, without the cost of torch.distributions."""
        if self.continuous:
            loc, scale = self(observation)
            noise = torch.randn_like(loc)
            return loc + scale * noise, (-0.5 * noise * noise - self.log_scale - 0.9189385).sum(-1)
        log_probs = self(observation).log_softmax(-1)
        action = (log_probs - torch.empty_like(log_probs).exponential_().log_()).argmax(-1, keepdim=True)
        return action.squeeze(-1), log_probs.gather(-1, action).squeeze(-1)


def probabilistic_actor(workload):
    from tensordict.nn import TensorDictModule
    from torchrl.modules import IndependentNormal, ProbabilisticActor

    keys = ["loc", "scale"] if workload.continuous else ["logits"]
    return ProbabilisticActor(
        TensorDictModule(Network(workload), ["observation"], keys),
        in_keys=keys,
        distribution_class=IndependentNormal if workload.continuous else torch.distributions.Categorical,
        return_log_prob=True,
    )
