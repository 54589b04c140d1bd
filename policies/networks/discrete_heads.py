"""The heads for discrete actions: categorical and Bernoulli for `actor_critic`, and epsilon-greedy for `q_network`."""

from __future__ import annotations

import torch
from torch import Tensor, distributions, nn

from ...specs.leaves import Leaf
from .encoders import flatten_last, one_hot
from .heads import DistributionArgs, Head

# The logit or value of an illegal action. It is finite, since a final observation may have no legal action.
ILLEGAL = -1e9


class CategoricalHead(Head):
    """For one choice among options, or for an array of such choices."""

    argument_names = ("logits",)
    can_mask = True

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf, input_size=sum(leaf.choices))
        self.choices = leaf.choices
        self.is_one_hot = leaf.kind == "onehot"
        if self.is_one_hot and leaf.shape != leaf.choices:
            raise ValueError(f"{leaf.name} is several one-hot choices. Use a categorical action spec.")
        # The shape in which the choices are arranged. It is empty for a single choice.
        self.choices_shape = () if self.is_one_hot else leaf.shape

    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        return {"logits": self._scores(output, mask)}

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Draw Gumbel noise, with which the largest logit is a sample. It is finite, and never outweighs `ILLEGAL`."""
        uniform = torch.rand(shape, device=device).clamp_(min=1e-30)
        return uniform.log_().neg_().log_().neg_()

    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        if noise is None:
            return self._best_action(arguments["logits"])
        return self._best_action(arguments["logits"] + noise)

    def distribution(self, arguments: DistributionArgs) -> distributions.Distribution:
        (logits,) = arguments.values()
        if self.is_one_hot:
            return distributions.OneHotCategorical(logits=logits, validate_args=False)
        each_choice = distributions.Categorical(logits=logits, validate_args=False)
        if not self.choices_shape:
            return each_choice
        return distributions.Independent(each_choice, len(self.choices_shape), validate_args=False)

    def encode(self, action: Tensor) -> Tensor:
        if self.is_one_hot:
            return action.float()
        return one_hot(flatten_last(action, len(self.action_shape)), self.choices)

    def _scores(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """Mask the MLP's output, and give it a row for each choice. Shorter rows are padded with illegal options."""
        if mask is not None:
            output = torch.where(mask.bool(), output, ILLEGAL)
        if not self.choices_shape:
            return output

        most_options = max(self.choices)
        if min(self.choices) < most_options:
            rows = []
            for row in output.split(list(self.choices), -1):
                padding = most_options - row.shape[-1]
                rows.append(nn.functional.pad(row, (0, padding), value=ILLEGAL))
            output = torch.cat(rows, -1)
        return torch.unflatten(output, -1, (*self.choices_shape, most_options))

    def _best_action(self, scores: Tensor) -> Tensor:
        action = scores.argmax(-1)
        if self.is_one_hot:
            action = one_hot(action.unsqueeze(-1), self.choices)
        # Comparing is quicker than a `to` that has nothing to do.
        if action.dtype is self.action_dtype:
            return action
        return action.to(self.action_dtype)


class EpsilonGreedyHead(CategoricalHead):
    """Reads the MLP's output as each action's value. With probability `epsilon`, it takes a random legal action."""

    argument_names = ("action_value",)
    has_log_prob = False
    epsilon: Tensor

    def __init__(self, leaf: Leaf, epsilon: float) -> None:
        if len(leaf.choices) != 1:
            raise ValueError(f"a Q-network needs one discrete action, and {leaf.name} is not. Use PPO or SAC.")
        super().__init__(leaf)
        self.register_buffer("epsilon", torch.tensor(float(epsilon)))

    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        if mask is not None:
            # A final observation may allow no action, and DQN still bootstraps from its value. So all are allowed.
            legal = mask.bool()
            mask = legal | ~legal.any(-1, keepdim=True)
        return {"action_value": self._scores(output, mask)}

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Draw positive random scores for the rows that explore, and zeros for the others."""
        scores = 1 + torch.rand(shape, device=device)
        explores = torch.rand((*shape[:-1], 1), device=device) < self.epsilon
        return torch.where(explores, scores, 0)

    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        values = arguments["action_value"]
        if noise is None:
            return self._best_action(values)
        takes_random_score = (noise > 0) & (values != ILLEGAL)
        return self._best_action(torch.where(takes_random_score, noise, values))


class BernoulliHead(Head):
    """For the independent bits of a `MultiBinary` space."""

    argument_names = ("logits",)

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf, input_size=leaf.size)

    def distribution_args(self, output: Tensor, mask: Tensor | None) -> DistributionArgs:
        return {"logits": self._to_action_shape(output)}

    def noise(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Draw logistic noise, which a logit exceeds with the probability that it stands for."""
        return torch.rand(shape, device=device).logit_()

    def choose(self, arguments: DistributionArgs, noise: Tensor | None) -> Tensor:
        threshold = 0 if noise is None else noise
        return (arguments["logits"] > threshold).to(self.action_dtype)

    def distribution(self, arguments: DistributionArgs) -> distributions.Distribution:
        each_bit = _AnyDtypeBernoulli(logits=arguments["logits"], validate_args=False)
        return distributions.Independent(each_bit, len(self.action_shape), validate_args=False)


class _AnyDtypeBernoulli(distributions.Bernoulli):
    """Takes actions in the integer dtype that a batch holds them in. torch's own needs floats."""

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob: Tensor = distributions.Bernoulli.log_prob(self, value.to(self.logits.dtype))
        return log_prob
