"""Networks for an env with several agents, built from the `Network` of one agent.

Agents come in groups. A batch keeps a group's values under the group's name, with a dimension for its agents after
the batch's own dimensions. A group's networks are called its members: one that all its agents share, or one for each.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...common.keys import Key, Values
from ...specs import EnvSpecs
from ...specs.env_specs import leaves_of
from ...specs.leaves import PRESENT, Array
from ..interface import ActingNetwork, PolicyFn
from .heads import DistributionArgs, Head
from .layers import module_list
from .network import Network, NetworkKeys
from .recurrent import IS_INIT
from .spec_signature import SpecSignature

KeyT = TypeVar("KeyT", str, Key)


class SplitBatch(NamedTuple):
    """A group's values as a part for each member. The agents' dimension comes first there, so that time stays last."""

    parts: list[Values]
    batch_ndim: int

    @property
    def has_time(self) -> bool:
        return self.batch_ndim > 1

    def join(self, results: Sequence[Tensor]) -> Tensor:
        """Join a result from each member, and put the agents' dimension back where a batch has it."""
        joined = results[0] if len(results) == 1 else torch.cat(list(results))
        return joined.movedim(0, self.batch_ndim)

    def join_by_key(self, results: Sequence[Mapping[KeyT, Tensor]]) -> dict[KeyT, Tensor]:
        joined = {}
        for key in results[0]:
            joined[key] = self.join([result[key] for result in results])
        return joined


class GroupSplitter:
    """Translates between a batch and the members of one group, which know only the keys and shapes of one agent."""

    def __init__(self, specs: EnvSpecs, group: str, member_inputs: Sequence[Key], num_members: int) -> None:
        self.group = group
        self.num_agents = len(specs.groups[group])
        self.member_inputs = list(member_inputs)
        self._num_members = num_members

        # Comparing one observation with its spec shows how many dimensions a batch has.
        self._reference_key = self.batch_key(member_inputs[0])
        shapes = {leaf.key: leaf.shape for leaf in leaves_of(specs).observation}
        self._reference_ndim = len(shapes[self._reference_key])

    def batch_key(self, member_key: Key) -> Key:
        """Return where a batch has what a member knows by this key. `is_init` is the env's, and not a group's."""
        if member_key == IS_INIT:
            return member_key
        if member_key[0] == "next":
            return ("next", self.group, *member_key[1:])
        return (self.group, *member_key)

    def with_batch_keys(self, member_values: Values) -> Values:
        return {self.batch_key(key): value for key, value in member_values.items()}

    def split(self, batch: Values, extra_keys: Sequence[Key] = ()) -> SplitBatch:
        """Give each member its inputs, and any of the `extra_keys` that the batch has."""
        batch_ndim = batch[self._reference_key].ndim - self._reference_ndim
        values = {}
        for key in (*self.member_inputs, *extra_keys):
            value = batch.get(self.batch_key(key), None)
            if value is None:
                continue
            if key == IS_INIT:
                values[key] = value.expand(self.num_agents, *value.shape)
            else:
                values[key] = value.movedim(batch_ndim, 0)

        if self._num_members == 1:
            return SplitBatch([values], batch_ndim)
        parts = []
        for agent in range(self.num_agents):
            parts.append({key: value[agent, None] for key, value in values.items()})
        return SplitBatch(parts, batch_ndim)


class GroupNetwork(nn.Module):
    """Runs one group's members on a batch. An `Actor` takes it in place of a `Network`, whose methods these mirror."""

    def __init__(self, specs: EnvSpecs, group: str, members: Sequence[Network]) -> None:
        super().__init__()
        member_keys = members[0].keys
        self.members = module_list(members)
        self.splitter = GroupSplitter(specs, group, member_keys.inputs, len(members))
        self.keys = _keys_in_batch(member_keys, self.splitter)

        observation_keys = [self.splitter.batch_key(key) for key in members[0].body.observation_keys]
        if self.keys.mask is not None:
            observation_keys.append(self.keys.mask)
        self.signature = SpecSignature(specs, observation_keys)

    @property
    def head(self) -> Head:
        """Any member's head can make the whole group's distribution, which depends only on its arguments."""
        return self.members[0].head

    def distribution_args(self, inputs: Values, sequences: bool = False) -> DistributionArgs:
        split = self.splitter.split(inputs)
        results = []
        for member, part in zip(self.members, split.parts, strict=True):
            results.append(member.distribution_args(part, sequences and split.has_time))
        return split.join_by_key(results)

    def forward(self, inputs: Values, greedy: bool, sequences: bool = False) -> Values:
        split = self.splitter.split(inputs)
        results = []
        for member, part in zip(self.members, split.parts, strict=True):
            results.append(member(part, greedy, sequences and split.has_time))
        return self.splitter.with_batch_keys(split.join_by_key(results))

    def greedy(self, inputs: Values) -> Values:
        split = self.splitter.split(inputs)
        results = [member.greedy(part) for member, part in zip(self.members, split.parts, strict=True)]
        return self.splitter.with_batch_keys(split.join_by_key(results))

    def inference_fn(self, greedy: bool) -> PolicyFn:
        member_fns = [member.inference_fn(greedy) for member in self.members]
        return _GroupInference(self.splitter, member_fns).act

    def update_normalization(self, batch: Values) -> None:
        """Update each member's statistics from its own agents, in the steps in which they are present."""
        split = self.splitter.split(batch, extra_keys=[PRESENT])
        for member, part in zip(self.members, split.parts, strict=True):
            present = part.get(PRESENT)
            if present is None:
                member.update_normalization(part)
            elif present.any():
                member.update_normalization({key: part[key][present] for key in member.body.observation_keys})

    def member_outputs(self, outputs: Values) -> Values:
        """Pick this group's outputs from those of all groups, and give them a member's keys."""
        picked = {}
        for key in self.members[0].keys.outputs:
            batch_key = self.splitter.batch_key(key)
            if batch_key in outputs:
                picked[key] = outputs[batch_key]
        return picked


def _keys_in_batch(member: NetworkKeys, splitter: GroupSplitter) -> NetworkKeys:
    """Return a whole group's keys, from those of a member."""
    batch_key = splitter.batch_key
    return NetworkKeys(
        body_inputs=[batch_key(key) for key in member.body_inputs],
        mask=None if member.mask is None else batch_key(member.mask),
        state_shapes={batch_key(key): (splitter.num_agents, *shape) for key, shape in member.state_shapes.items()},
        distribution_args={name: batch_key(key) for name, key in member.distribution_args.items()},
        action=batch_key(member.action),
        log_prob=None if member.log_prob is None else batch_key(member.log_prob),
    )


class _GroupInference:
    """Takes one step for a group with its members' inference functions. Values have the shape `[envs, agents, ...]`."""

    def __init__(self, splitter: GroupSplitter, member_fns: Sequence[PolicyFn]) -> None:
        self._splitter = splitter
        self._member_fns = member_fns
        # A single step does not read `is_init`.
        self._batch_keys = {key: splitter.batch_key(key) for key in splitter.member_inputs if key != IS_INIT}

    def act(self, inputs: Values) -> Values:
        group_inputs = {}
        for key, batch_key in self._batch_keys.items():
            if batch_key in inputs:
                group_inputs[key] = inputs[batch_key]
        if len(self._member_fns) == 1:
            return self._act_with_shared_member(group_inputs)
        return self._act_with_own_members(group_inputs)

    def _act_with_shared_member(self, inputs: Values) -> Values:
        """To the one member, each agent of each env is a row."""
        (member_fn,) = self._member_fns
        rows = {key: value.flatten(0, 1) for key, value in inputs.items()}
        outputs = {}
        for key, value in member_fn(rows).items():
            outputs[self._splitter.batch_key(key)] = value.reshape(-1, self._splitter.num_agents, *value.shape[1:])
        return outputs

    def _act_with_own_members(self, inputs: Values) -> Values:
        results = []
        for agent, member_fn in enumerate(self._member_fns):
            results.append(member_fn({key: value[:, agent] for key, value in inputs.items()}))
        outputs = {}
        for key in results[0]:
            outputs[self._splitter.batch_key(key)] = _stack_agents([result[key] for result in results])
        return outputs


def _stack_agents(values: list[Tensor] | list[Array]) -> Tensor | Array:
    if isinstance(values[0], np.ndarray):
        return np.stack(values, 1)
    return torch.stack(values, 1)


class MultiAgentNetwork(nn.Module, ActingNetwork):
    """The networks of all groups. `ActingNetwork` describes the methods that a collector calls.

    Mending, checking and finishing outputs needs no weights, so a group's first member does it for all its agents.
    """

    def __init__(self, groups: Sequence[GroupNetwork], signature: SpecSignature) -> None:
        super().__init__()
        self.groups = module_list(groups)
        self.signature = signature

    def update_normalization(self, batch: Values) -> None:
        for group in self.groups:
            group.update_normalization(batch)

    def forward(self, inputs: Values, greedy: bool, sequences: bool = False) -> Values:
        outputs: Values = {}
        for group in self.groups:
            outputs |= group(inputs, greedy, sequences)
        return outputs

    def greedy(self, inputs: Values) -> Values:
        outputs: Values = {}
        for group in self.groups:
            outputs |= group.greedy(inputs)
        return outputs

    def inference_fn(self, greedy: bool) -> PolicyFn:
        group_fns = [group.inference_fn(greedy) for group in self.groups]

        def act(inputs: Values) -> Values:
            outputs: Values = {}
            for group_fn in group_fns:
                outputs |= group_fn(inputs)
            return outputs

        return act

    def on_random_action(self, outputs: Values, log_prob: Tensor) -> None:
        for group in self.groups:
            # `log_prob` is that of all agents' actions together. The caller fills in each agent's own afterwards.
            unknown = log_prob.new_full((len(log_prob), group.splitter.num_agents), math.nan)
            member_outputs = group.member_outputs(outputs)
            group.members[0].on_random_action(member_outputs, unknown)
            outputs.update(group.splitter.with_batch_keys(member_outputs))

    def check(self, outputs: Values) -> None:
        for group in self.groups:
            group.members[0].check(group.member_outputs(outputs))

    def finish(self, outputs: Values) -> None:
        for group in self.groups:
            member_outputs = group.member_outputs(outputs)
            group.members[0].finish(member_outputs)
            outputs.update(group.splitter.with_batch_keys(member_outputs))
