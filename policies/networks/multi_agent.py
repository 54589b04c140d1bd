"""Networks for several agents: each group runs the networks of one agent, on all of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import PRESENT, Key
from ..interface import ActingNetwork
from .heads import Head
from .network import Keys, Network, Values
from .spec_signature import Fit

_IS_INIT: Key = ("is_init",)


class Agents:
    """Between a batch's keys and those of one agent, for `parts` networks that divide a group among them."""

    def __init__(self, specs: EnvSpecs, group: str, member: Network, parts: int) -> None:
        self.group, self.count, self._parts = group, len(specs.groups[group]), parts
        self.reads = [*member.keys.reads, *member.keys.masks]
        self._dims = next(len(x.shape) for x in leaves_of(specs).observation if x.key == (group, *self.reads[0]))

    def outer(self, key: Key) -> Key:
        return key if key == _IS_INIT else ("next", self.group, *key[1:]) if key[0] == "next" else (self.group, *key)

    def split(self, data: Any, more: Sequence[Key] = ()) -> tuple[list[Values], int]:
        """Each network's inputs, with its agents first, so that time stays last; and the batch's dimensions."""
        dims, own = data[self.outer(self.reads[0])].ndim - self._dims, {}
        for key in (*self.reads, *more):
            if (value := data.get(self.outer(key), None)) is not None:
                own[key] = value.expand(self.count, *value.shape) if key == _IS_INIT else value.movedim(dims, 0)
        if self._parts == 1:
            return [own], dims
        return [{key: value[agent, None] for key, value in own.items()} for agent in range(self.count)], dims

    def join(self, parts: Sequence[Tensor], dims: int) -> Tensor:
        return (torch.cat(list(parts)) if parts[1:] else parts[0]).movedim(0, dims)


class GroupNetwork(nn.Module):
    """Stands where a `Network` does. `members` has one that all agents share, or one for each."""

    def __init__(self, specs: EnvSpecs, group: str, members: Sequence[Network]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.agents = agents = Agents(specs, group, members[0], len(members))
        own = members[0].keys
        reads, masks, arguments, log_probs = (
            list(map(agents.outer, keys)) for keys in (own.reads, own.masks, own.arguments, own.log_probs)
        )
        state = {agents.outer(key): (agents.count, *shape) for key, shape in own.state.items()}
        self.keys = Keys(reads, masks, state, arguments, agents.outer(own.action), log_probs)
        self.fit = Fit(specs, [*map(agents.outer, members[0].body.keys), *masks], masked=False)

    @property
    def head(self) -> Head:
        """Any member's gives the distribution, whose arguments say all."""
        return self.members[0].head  # type: ignore[no-any-return]

    def arguments(self, inputs: Any, sequences: bool = False) -> tuple[Tensor, ...]:
        parts, dims = self.agents.split(inputs)
        found = [
            member.arguments(part, sequences and dims > 1) for member, part in zip(self.members, parts, strict=True)
        ]
        return tuple(self.agents.join(argument, dims) for argument in zip(*found, strict=True))

    def _each(self, call: Callable[[Network, Values, int], Values], inputs: Any) -> Values:
        parts, dims = self.agents.split(inputs)
        found = [call(member, part, dims) for member, part in zip(self.members, parts, strict=True)]
        return {self.agents.outer(key): self.agents.join([own[key] for own in found], dims) for key in found[0]}

    def forward(self, inputs: Any, greedy: bool, sequences: bool = False) -> Values:
        return self._each(lambda member, part, dims: member(part, greedy, sequences and dims > 1), inputs)

    def greedy(self, inputs: Any) -> Values:
        return self._each(lambda member, part, _: member.greedy(part), inputs)

    def inference_fn(self, greedy: bool) -> Callable[[Any], Values]:
        """As a member's, to which each agent of each env is a row."""
        calls, count = [member.inference_fn(greedy) for member in self.members], self.agents.count
        reads = [(key, self.agents.outer(key)) for key in self.agents.reads if key != _IS_INIT]

        def act(inputs: Any) -> Values:
            own = {key: inputs[outer] for key, outer in reads if outer in inputs}
            if len(calls) == 1:
                found = calls[0]({key: value.flatten(0, 1) for key, value in own.items()})
                return {self.agents.outer(key): v.reshape(-1, count, *v.shape[1:]) for key, v in found.items()}
            each = [call({key: value[:, agent] for key, value in own.items()}) for agent, call in enumerate(calls)]
            return {self.agents.outer(key): _stack([part[key] for part in each]) for key in each[0]}

        return act

    def _as_one(self, call: Callable[[Values], None], outputs: Values) -> None:
        """What a member does to its outputs needs no weights, so one can do it for all."""
        keys = self.members[0].keys.writes
        call(own := {key: outputs[outer] for key in keys if (outer := self.agents.outer(key)) in outputs})
        outputs.update({self.agents.outer(key): value for key, value in own.items()})

    def on_random_action(self, outputs: Values, log_prob: Tensor) -> None:
        """The log-probability of all agents' actions together says nothing of any one's, which the caller adds."""
        unknown = log_prob.new_full((len(log_prob), self.agents.count), math.nan)
        self._as_one(lambda own: self.members[0].on_random_action(own, unknown), outputs)

    def finish(self, outputs: Values) -> None:
        self._as_one(self.members[0].finish, outputs)

    def check(self, outputs: Values) -> None:
        self._as_one(self.members[0].check, outputs)

    def update_normalization(self, batch: Any) -> None:
        for member, part in zip(self.members, self.agents.split(batch, [PRESENT])[0], strict=True):
            if (present := part.get(PRESENT)) is None:
                member.update_normalization(part)
            elif present.any():
                member.update_normalization({key: part[key][present] for key in member.body.keys})


def _stack(parts: list[Any]) -> Any:
    return np.stack(parts, 1) if isinstance(parts[0], np.ndarray) else torch.stack(parts, 1)


class TeamNetwork(nn.Module, ActingNetwork):
    """Every group's network. This is what a collector's workers get."""

    def __init__(self, groups: Sequence[GroupNetwork], fit: Fit) -> None:
        super().__init__()
        self.groups: Any = nn.ModuleList(groups)
        self.fit = fit

    def forward(self, inputs: Any, greedy: bool, sequences: bool = False) -> Values:
        return {key: value for group in self.groups for key, value in group(inputs, greedy, sequences).items()}

    def greedy(self, inputs: Any) -> Values:
        return {key: value for group in self.groups for key, value in group.greedy(inputs).items()}

    def inference_fn(self, greedy: bool) -> Callable[[Any], Values]:
        calls = [group.inference_fn(greedy) for group in self.groups]
        return lambda inputs: {key: value for call in calls for key, value in call(inputs).items()}

    def on_random_action(self, outputs: Values, log_prob: Tensor) -> None:
        for group in self.groups:
            group.on_random_action(outputs, log_prob)

    def finish(self, outputs: Values) -> None:
        for group in self.groups:
            group.finish(outputs)

    def check(self, outputs: Values) -> None:
        for group in self.groups:
            group.check(outputs)

    def update_normalization(self, batch: Any) -> None:
        for group in self.groups:
            group.update_normalization(batch)
