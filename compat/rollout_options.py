"""The part of a collector's arguments that one `TensorDictRollout` needs. It is sent to that rollout's worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType
from torchrl.envs.transforms import PolicyVersion

from .torchrl_arguments import CollectorArguments, DeviceArgument


class Devices(NamedTuple):
    """Where a rollout's batch is stored, and where its policy and its env run. With None, nothing is moved."""

    storing: torch.device | None
    policy: torch.device | None
    env: torch.device | None

    @classmethod
    def parse(
        cls, storing: DeviceArgument, policy: DeviceArgument, env: DeviceArgument, default: DeviceArgument
    ) -> Devices:
        """`default` is the `device` that was given for all three purposes."""
        devices = cls(_as_device(storing, default), _as_device(policy, default), _as_device(env, default))
        if devices.storing is None and devices.policy == devices.env:
            return devices._replace(storing=devices.env)
        return devices


def _as_device(own: DeviceArgument, default: DeviceArgument) -> torch.device | None:
    device = default if own is None else own
    return None if device is None else torch.device(device)


def to_device(data: TensorDictBase, device: torch.device | None) -> TensorDictBase:
    """Return `data` itself if the device is None, or if it is already there."""
    if device is None or data.device == device:
        return data
    return data.to(device)


class BatchRequest(NamedTuple):
    """How to collect one batch. It comes from the collector's attributes, which the user may change at any time."""

    num_frames: int
    random_actions: bool
    exploration_type: ExplorationType
    reset_first: bool
    policy_version: int | str | None


@dataclass(frozen=True)
class RolloutOptions:
    """Except for the first two, each field is TorchRL's argument of the same name."""

    devices: Devices
    version_tracker: PolicyVersion | None  # The transform that writes the policy's version to each step.
    track_traj_ids: bool
    max_frames_per_traj: int | None
    set_truncated: bool
    trust_policy: bool | None
    compile_policy: bool | Mapping[str, Any] | None
    cudagraph_policy: bool | Mapping[str, Any] | None
    auto_register_policy_transforms: bool | None

    @classmethod
    def from_arguments(
        cls,
        arguments: CollectorArguments,
        devices: Devices,
        version_tracker: PolicyVersion | None,
        track_traj_ids: bool = True,
    ) -> RolloutOptions:
        return cls(
            devices=devices,
            version_tracker=version_tracker,
            track_traj_ids=track_traj_ids,
            max_frames_per_traj=arguments.max_frames_per_traj,
            set_truncated=arguments.set_truncated,
            trust_policy=arguments.trust_policy,
            compile_policy=arguments.compile_policy,
            cudagraph_policy=arguments.cudagraph_policy,
            auto_register_policy_transforms=arguments.auto_register_policy_transforms,
        )
