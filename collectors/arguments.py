"""Checks on the collector's arguments, and the fixed rules that follow from them."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torchrl.envs import ExplorationType

from .settings import whole_number


def batch_frames(frames_per_batch: Any, num_envs: int) -> int:
    frames = whole_number("frames_per_batch", frames_per_batch, 1)
    if frames % num_envs:
        near = [count * num_envs for count in (frames // num_envs, frames // num_envs + 1) if count]
        raise ValueError(
            f"frames_per_batch={frames} is not divisible by num_envs={num_envs}. Use {' or '.join(map(str, near))}."
        )
    return frames


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def check_policy(policy: Any) -> None:
    if not callable(policy):
        raise TypeError(f"a policy is a module or function that takes a TensorDict, not {policy!r}")
    is_function = inspect.isfunction(policy.func if isinstance(policy, functools.partial) else policy)
    if is_function and next(iter(inspect.signature(policy).parameters), None) == "specs":
        raise TypeError("this policy takes specs, so it is a factory. Pass it as policy_factory=.")


def check_factory(factory: Any) -> None:
    if factory is not None and (isinstance(factory, torch.nn.Module) or not callable(factory)):
        raise TypeError("policy_factory is a function from specs to a policy. Pass a built policy as policy=.")


def exploration(value: Any) -> Any:
    if value is None or isinstance(value, ExplorationType):
        return value
    if str(value).upper() not in ExplorationType.__members__:
        raise ValueError(f"exploration_type must be one of {list(ExplorationType.__members__)}, not {value!r}")
    return ExplorationType[str(value).upper()]


def torch_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0', not {name!r}") from None
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device is {name!r}, but torch finds no CUDA device. Use device='cpu'.")
        torch.cuda.init()  # so that its generator is among the streams that are swapped
    return device


def runs_in_workers(inference: str, device: str, isolated: bool, num_workers: int) -> bool:
    if inference not in ("auto", "workers", "central"):
        raise ValueError(f"inference must be 'auto', 'workers' or 'central', not {inference!r}")
    if inference == "workers" and num_workers and (isolated or device != "cpu"):
        why = "isolated envs run without torch" if isolated else f"workers run on the CPU, not on {device}"
        raise ValueError(f"inference='workers' is not possible, since {why}. Use 'central'.")
    return inference != "central" and num_workers > 0 and device == "cpu" and not isolated


def preload(policy_or_factory: Any) -> tuple[str, ...]:
    """Built-in policies act with torch alone, which takes less than half as long to import."""
    while isinstance(policy_or_factory, functools.partial):
        policy_or_factory = policy_or_factory.func
    built_in = str(getattr(policy_or_factory, "__module__", "")).startswith("rollspec.policies.")
    return (
        f"{__package__}.rollout",
        f"{__package__}.weights",
        *(() if built_in else (f"{__package__}.direct",)),
    )
