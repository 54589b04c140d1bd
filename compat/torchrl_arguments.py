"""Which of TorchRL's arguments the classes of this package support, and how their constructors read them.

Each class takes the signature and the defaults of its namesake in the installed TorchRL. An argument is supported if
it is a field of the class's dataclass here. Any other would have no effect, so it is refused unless it is at its
default, or at a value in the dataclass's `ALREADY_TRUE`, which asks for what happens here anyway. Some fields only say
how TorchRL is to do its work, and can change no result. `docs/reference/compatibility.md` lists those, and all that is
refused.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType
from torchrl.envs.transforms import PolicyVersion
from torchrl.weight_update import SharedMemWeightSyncScheme, WeightSyncScheme

DeviceArgument: TypeAlias = torch.device | str | int | None
EnvMaker: TypeAlias = EnvBase | Callable[..., EnvBase]  # An env, or a function that builds one.
EnvKwargs: TypeAlias = Mapping[str, Any] | None
UserPolicy: TypeAlias = Any  # A module or a function, in any form that TorchRL takes, or None for random actions.


@dataclass(frozen=True)
class SupportedArguments:
    """The supported arguments of one class, as the user gave them. TorchRL's documentation says what they mean."""

    ALREADY_TRUE: ClassVar[dict[str, object]] = {}


@dataclass(frozen=True)
class CollectorArguments(SupportedArguments):
    """Those of all collectors. With workers, some may be lists that have a value for each worker."""

    create_env_fn: EnvMaker | Sequence[EnvMaker]
    create_env_kwargs: EnvKwargs
    max_frames_per_traj: int | None
    reset_at_each_iter: bool
    set_truncated: bool

    policy: UserPolicy
    policy_factory: Callable[..., UserPolicy] | None
    trust_policy: bool | None
    compile_policy: bool | Mapping[str, Any] | None
    cudagraph_policy: bool | Mapping[str, Any] | None
    auto_register_policy_transforms: bool | None
    track_policy_version: bool | PolicyVersion
    exploration_type: ExplorationType | None
    init_random_frames: int | None

    device: DeviceArgument
    storing_device: DeviceArgument
    policy_device: DeviceArgument
    env_device: DeviceArgument

    frames_per_batch: int | Sequence[int]
    total_frames: float | None
    pre_collect_hook: Callable[[], None] | None
    post_collect_hook: Callable[[TensorDictBase], None] | None
    postproc: Callable[[TensorDictBase], TensorDictBase] | None
    split_trajs: bool | None
    trajs_per_batch: int | None
    traj_format: str | None

    replay_buffer: ReplayBuffer | None
    extend_buffer: bool
    replay_write_mode: str | None

    # These can change no result.
    use_buffers: bool | None
    no_cuda_sync: bool
    trajs_per_write: int | None
    worker_idx: int | None
    weight_sync_schemes: Mapping[str, WeightSyncScheme] | None

    def __post_init__(self) -> None:
        """The workers always have the policy's current weights, which is what TorchRL's default scheme gives."""
        for model_id, scheme in (self.weight_sync_schemes or {}).items():
            if model_id != "policy" or type(scheme) is not SharedMemWeightSyncScheme or scheme.per_worker_weights:
                raise NotImplementedError(
                    "rollspec.compat supports no weight_sync_schemes but {'policy': SharedMemWeightSyncScheme()}"
                )


@dataclass(frozen=True)
class SingleCollectorArguments(CollectorArguments):
    """Those of a `Collector` that collects in the caller's process."""

    ALREADY_TRUE: ClassVar[dict[str, object]] = {"backend": "direct", "num_collectors": 1}

    track_traj_ids: bool
    return_same_td: bool  # This can change no result.


@dataclass(frozen=True)
class MultiCollectorArguments(CollectorArguments):
    """Those of the collectors that have workers."""

    ALREADY_TRUE: ClassVar[dict[str, object]] = {"preemptive_threshold": 1.0}

    num_workers: int | None
    update_at_each_batch: bool
    cat_results: str | int | None
    init_fn: Callable[[], None] | None
    num_threads: int | None
    num_sub_threads: int


@dataclass(frozen=True)
class ParallelEnvArguments(SupportedArguments):
    """Those of `ParallelEnv`."""

    num_workers: int
    create_env_fn: EnvMaker | Sequence[EnvMaker]
    create_env_kwargs: EnvKwargs | Sequence[EnvKwargs]
    device: DeviceArgument
    serial_for_single: bool
    num_threads: int | None
    num_sub_threads: int

    # These can change no result.
    mp_start_method: str | None
    use_buffers: bool | None
    shared_memory: bool
    share_individual_td: bool | None
    metadata_from_workers: bool
    non_blocking: bool
    consolidate: bool
    daemon: bool
    shutdown_timeout: float


ArgumentsT = TypeVar("ArgumentsT", bound=SupportedArguments)
MethodT = TypeVar("MethodT", bound=Callable[..., Any])


def signature_of(namesake: type[Any]) -> Callable[[MethodT], MethodT]:
    """Make `help` and `inspect` show a constructor that takes `*args, **kwargs` with the namesake's parameters."""

    def decorate(method: MethodT) -> MethodT:
        vars(method)["__signature__"] = inspect.signature(namesake.__init__)
        return method

    return decorate


def read_arguments(
    supported: type[ArgumentsT], namesake: type[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ArgumentsT:
    """Read a constructor's arguments as its namesake in TorchRL would, and return the supported ones.

    Raises:
        TypeError: The namesake does not take these arguments.
        NotImplementedError: An argument asks for something that is not supported.
    """
    signature = inspect.signature(namesake.__init__)
    bound = signature.bind(None, *args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    del given["self"]
    unknown = list(given.pop("kwargs", {}))
    if unknown:
        raise TypeError(f"{namesake.__name__} got an unexpected keyword argument {unknown[0]!r}")

    supported_names = [field.name for field in dataclasses.fields(supported)]
    for name, value in given.items():
        if name in supported_names:
            continue
        default = signature.parameters[name].default
        if value not in (default, supported.ALREADY_TRUE.get(name, default)):
            raise NotImplementedError(f"rollspec.compat does not support {name}={value!r}. Leave it at {default!r}.")
    return supported(**{name: given[name] for name in supported_names})


def per_worker(name: str, value: Any, num_workers: int) -> list[Any]:
    """Return a value for each worker, from an argument that is either such a list or one value for all."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * num_workers
    if len(value) != num_workers:
        raise ValueError(f"{name} has {len(value)} entries, but there are {num_workers} workers")
    return list(value)
