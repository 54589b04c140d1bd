"""The interface of whatever carries out a `RolloutJob`."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ..env_groups.saved_envs import ExtraState
from ..parallel.interfaces import ParallelEnvs
from .state import RolloutJob, RolloutResult


class Rollouts(ABC):
    """What carries out a `BatchProducer`'s jobs on some envs. Each job brings a state, and each result has the next.

    `LocalRollouts` runs the policy in this process, and `WorkerRollouts` in the workers. In one of those workers,
    `SubclassRollouts` runs it through the user's subclass of `Rollout`.
    """

    @property
    @abstractmethod
    def envs(self) -> ParallelEnvs: ...

    @abstractmethod
    def submit(self, job: RolloutJob) -> None:
        """Start on a batch, with the policy as it is now. This may return before the batch is done."""

    @abstractmethod
    def result(self) -> RolloutResult:
        """Wait for that batch."""

    def run(self, job: RolloutJob) -> RolloutResult:
        self.submit(job)
        return self.result()

    def partial_result(self) -> RolloutResult | None:
        """After an env has raised, the steps before that one, if they can be had. Their last step is truncated."""
        return None

    def release_memory(self) -> None:  # noqa: B027
        """The envs have been closed."""

    def extra_states(self) -> list[ExtraState]:
        """What a subclass of `Rollout` in this process wants saved."""
        return []

    def load_extra_states(self, states: list[ExtraState]) -> None:  # noqa: B027
        """The reverse of `extra_states`."""
