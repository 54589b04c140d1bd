"""What a built-in policy offers to the collector, which can then act without TensorDicts and without TorchRL.

This is all that `collectors/` imports of `policies/`. Any other policy is called as it is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..common.keys import Values
from ..specs import EnvSpecs

if TYPE_CHECKING:
    from torch import Tensor

# From a step's inputs to the policy's outputs, both keyed as the batch is. It leaves its inputs alone.
PolicyFn = Callable[[Values], Values]


class ActingNetwork(ABC):
    """The part of a built-in policy that chooses actions. It is an `nn.Module` that needs only torch."""

    @abstractmethod
    def forward(self, inputs: Values, greedy: bool, sequences: bool = False) -> Values:
        """Return all outputs as tensors, with gradients. It keeps nothing from one call to the next."""

    @abstractmethod
    def greedy(self, inputs: Values) -> Values:
        """Return the likeliest action and the next recurrent state, in operations that an exporter can trace."""

    @abstractmethod
    def inference_fn(self, greedy: bool) -> PolicyFn:
        """Return the quickest function that acts with today's weights, on a fixed number of rows.

        It may give arrays in place of tensors, and leaves the rest to `finish`.
        """

    @abstractmethod
    def on_random_action(self, outputs: Values, log_prob: Tensor) -> None:
        """Mend the outputs that describe the action, which was replaced by a random one of this log-probability."""

    @abstractmethod
    def check(self, outputs: Values) -> None:
        """Raise `ValueError` if the outputs show that training has diverged."""

    @abstractmethod
    def finish(self, outputs: Values) -> None:
        """Check and complete the outputs of many steps at once, which is much quicker than at each step."""


class BuiltInPolicy(ABC):
    """A TensorDict module that one of rollspec's factories has made."""

    @abstractmethod
    def acting_network(self) -> ActingNetwork | None:
        """Return what may run in the policy's place, or None if that would skip some of the user's code."""

    @abstractmethod
    def check_specs(self, specs: EnvSpecs) -> None:
        """Raise `SpecMismatchError` if the policy cannot act in an env with these specs."""
