"""TorchRL's `ParallelEnv`. It reads and writes TensorDicts, and a `WorkerEnvBatch` runs its envs."""

from __future__ import annotations

import functools
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
import torchrl.envs
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from ..common.arguments import whole_number
from ..common.internals.tensordicts import unchecked_tensordict
from ..common.keys import Key, Values, as_key, nest
from ..common.refusals import Fixed, Refused
from .env_attributes import RemoteAttribute, attribute_of_envs
from .env_setup import build_env, load_env_state, with_copies_reseeded
from .gym_worker_env import GymWorkerEnv, is_bare_gym_env
from .torchrl_arguments import EnvKwargs, EnvMaker, ParallelEnvArguments, per_worker, read_arguments, signature_of
from .worker_env import Array, Arrays, TensorDictWorkerEnv, WorkerEnv
from .worker_env_batch import WorkerEnvBatch

_NO_BUFFERS = "It keeps its processes and its shared memory to itself."


class ParallelEnv(EnvBase):
    """Takes the arguments of `torchrl.envs.ParallelEnv`. Each env is built once, in its worker.

    Each has a process of its own, as in TorchRL, except that gymnasium's own envs share one for each core.

    Raises:
        EnvError: An env raised, died, hung, or returned a value that is not finite or does not fit its spec.
    """

    auto_complete_done_specs = False  # The envs inside have completed theirs, if they are to.
    pin_memory = Fixed(False)
    allow_step_when_done = Fixed(False)
    policy_proof = Fixed(None)
    has_lazy_inputs = Fixed(False)
    BATCHED_PIPE_TIMEOUT = Refused("An env that takes 300 s for a step is an EnvError.")
    meta_data = Refused("Read its specs.")
    select_and_clone = Refused(_NO_BUFFERS)
    parent_channels = Refused(_NO_BUFFERS)
    event = Refused(_NO_BUFFERS)
    shared_tensordicts = Refused(_NO_BUFFERS)
    shared_tensordict_parent = Refused(_NO_BUFFERS)

    @signature_of(torchrl.envs.ParallelEnv)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # This asks for a lambda to be made picklable, which it always is here.
        kwargs.pop("auto_wrap_envs", None)
        arguments = read_arguments(ParallelEnvArguments, torchrl.envs.ParallelEnv, args, kwargs)
        num_workers = whole_number("num_workers", arguments.num_workers, 1)
        makers = per_worker("create_env_fn", arguments.create_env_fn, num_workers)
        env_kwargs = per_worker("create_env_kwargs", arguments.create_env_kwargs, num_workers)

        in_this_process = arguments.serial_for_single and num_workers == 1
        if arguments.num_threads is not None:
            torch.set_num_threads(arguments.num_threads)
        envs = _start_envs(makers, env_kwargs, arguments.num_sub_threads, in_this_process)

        first = envs.descriptions[0]
        device = first.device if arguments.device is None else arguments.device
        super().__init__(device=device, batch_size=[num_workers, *first.batch_size])
        self._set_specs([description.input_spec for description in envs.descriptions])
        self._set_specs([description.output_spec for description in envs.descriptions])

        self.num_workers = num_workers
        self.create_env_fn = makers
        self.create_env_kwargs: list[Mapping[str, Any]] = [{} if kwargs is None else kwargs for kwargs in env_kwargs]
        self.serial_for_single = arguments.serial_for_single
        self.num_threads = torch.get_num_threads()
        self.num_sub_threads = arguments.num_sub_threads
        self.share_individual_td = bool(arguments.share_individual_td)
        self.non_blocking = arguments.non_blocking
        self.consolidate = arguments.consolidate
        self.daemon = arguments.daemon
        self.shutdown_timeout = arguments.shutdown_timeout

        self.is_gym = envs.is_gym
        self.is_closed = False
        self._in_this_process = in_this_process
        self._is_used = False  # TorchRL's builds its envs at its first use, and until then they can be configured.
        self._envs: WorkerEnvBatch | None = envs  # It is None once closed, and in a copy that has not been used.
        self._reward_keys_as_tuples = {as_key(key) for key in self.reward_keys}
        self._nested_shapes = self._find_nested_shapes()
        self._state_keys_in_outputs = [key for key in envs.input_names if key in envs.output_names]

    @classmethod
    def make_parallel(cls, *args: Any, num_envs: int = 1, **parallel_kwargs: Any) -> Self:
        if args and isinstance(args[0], int):
            return cls(*args, **parallel_kwargs)
        return cls(num_envs, *args, **parallel_kwargs)

    def configure_parallel(self, **options: Any) -> Self:
        """Of the constructor's arguments that this takes, only the numbers of threads have any effect."""
        given = {name: value for name, value in options.items() if value is not None}
        arguments = read_arguments(ParallelEnvArguments, torchrl.envs.ParallelEnv, (1, None), given)
        if arguments.num_threads is not None:
            self.num_threads = arguments.num_threads
            torch.set_num_threads(self.num_threads)
        if "num_sub_threads" in given:
            self.num_sub_threads = arguments.num_sub_threads
            self._rebuild_if_unused("num_sub_threads")
        return self

    def update_kwargs(self, kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Add to `create_env_kwargs`. As in TorchRL, envs that are in use get them only after `close`."""
        changes = per_worker("kwargs", kwargs, self.num_workers)
        self.create_env_kwargs = [{**old, **new} for old, new in zip(self.create_env_kwargs, changes, strict=True)]
        self._rebuild_if_unused("create_env_kwargs")

    def _rebuild_if_unused(self, setting: str) -> None:
        if self._envs is None:
            return
        if self._is_used:
            warnings.warn(f"these envs are in use, so they get the new {setting} only after close()", stacklevel=3)
            return
        self.close()
        self._running_envs()
        self._is_used = False

    def start(self) -> None:
        """Build the envs again after `close`. Any use does that too."""
        self._running_envs()

    def step_arrays(self, action: Array) -> Arrays:
        """If `is_gym`, take a step and return the entries of "next" as arrays, with no TensorDict."""
        return self._running_envs().step_arrays(action)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed each env with what the one before it returned, as TorchRL does."""
        for index in range(self.num_workers):
            set_env_seed = functools.partial(
                _set_env_seed, seed=seed, static_seed=static_seed, owns_process=not self._in_this_process
            )
            seed = self._running_envs().apply_to_one(index, set_env_seed)
        return seed

    def state_dict(self, *args: Any, **kwargs: Any) -> OrderedDict[str, Any]:
        """Return the state of each worker's transforms."""
        states = self._apply_to_envs(operator.methodcaller("state_dict"))
        return OrderedDict((f"worker{index}", state) for index, state in enumerate(states))

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load what `state_dict` returned, or give one env's state to all."""
        for index in range(self.num_workers):
            state = state_dict[f"worker{index}"] if "worker0" in state_dict else state_dict
            self._running_envs().apply_to_one(index, functools.partial(load_env_state, state=state, **kwargs))

    def close(self, *, raise_if_closed: bool = True) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs = None
        self.is_closed = True

    def __getattr__(self, name: str) -> Any:
        """Return the envs' own attribute, as a list with one for each; or their method, which returns such a list.

        As in TorchRL, the workers are asked for any public name that this object lacks, even a mistyped one.
        """
        member = getattr(type(self), name, None)
        if isinstance(member, Refused):
            member.refuse(self)
        try:
            return super().__getattr__(name)
        except AttributeError:
            from_envs = self._attribute_of_envs(name)
            if from_envs is None:
                raise
            return from_envs

    def _attribute_of_envs(self, name: str) -> RemoteAttribute | None:
        """Return None unless the envs are running, and all have this attribute."""
        envs: WorkerEnvBatch | None = vars(self).get("_envs")
        if envs is None or name.startswith("_") or hasattr(EnvBase, name):
            return None
        return attribute_of_envs(envs.apply, (name,))

    def __getitem__(self, index: object) -> NoReturn:
        raise NotImplementedError("rollspec's ParallelEnv does not support indexing. Step some envs with '_step'.")

    def __setitem__(self, index: object, env: object) -> NoReturn:
        raise NotImplementedError("rollspec's ParallelEnv does not support indexing. Use load_state_dict.")

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as the one in a collector's worker, starts envs of its own."""
        return {**super().__getstate__(), "_envs": None}

    def __repr__(self) -> str:
        return f"ParallelEnv(num_workers={self.num_workers}, batch_size={list(self.batch_size)})"

    # TorchRL's `EnvBase` calls the next three methods.

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        envs = self._running_envs()
        # The first reset is always of all envs.
        mask = None
        if tensordict is not None and envs.last_tensors:
            mask = self._reset_mask(tensordict)
        if mask is not None and not mask.any():
            unchanged = {key: tensor.clone() for key, tensor in envs.last_tensors.items()}
            return self._to_tensordict(self._without_rewards(unchanged), non_tensors=None)

        outputs = envs.reset(mask, tensordict, kwargs)
        return self._to_tensordict(self._without_rewards(outputs.tensors), outputs.non_tensors)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        envs = self._envs
        if envs is None or not envs.last_tensors:
            raise RuntimeError("call reset() before the first step")
        step_flags = tensordict.get("_step", None)
        mask = None if step_flags is None else self._any_in_each_env(step_flags)

        inputs = {}
        for key in envs.input_names:
            value = tensordict.get(key, envs.last_tensors.get(key))
            if value is None and key in self.full_state_spec:
                value = self.full_state_spec[key].zero()
            # For a missing action, indexing raises TensorDict's own `KeyError`.
            inputs[key] = tensordict[key] if value is None else value
        outputs = envs.step(mask, inputs)
        results = self._to_tensordict(outputs.tensors, outputs.non_tensors)

        # A policy writes its next state under "next". That replaces the old state, which a worker's primer has copied.
        if not self.is_gym:
            from_policy = tensordict.get("next", None)
            if from_policy is not None:
                results.update(from_policy.select(*self._state_keys_in_outputs, strict=False))
        return results

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def _running_envs(self) -> WorkerEnvBatch:
        if self._envs is None:
            self._envs = _start_envs(
                self.create_env_fn, self.create_env_kwargs, self.num_sub_threads, self._in_this_process
            )
            self.is_closed = False
        if not self._is_used:  # Setting an attribute of a module is slow, and this runs at every step.
            self._is_used = True
        return self._envs

    def _apply_to_envs(self, function: Callable[[EnvBase], Any]) -> list[Any]:
        return self._running_envs().apply(function)

    def _set_specs(self, spec_by_env: Sequence[Composite]) -> None:
        """Join the envs' `input_spec`s, or their `output_spec`s, and take each part as this env's own."""
        first, *others = spec_by_env
        if all(other == first for other in others):
            joined = first.expand(self.batch_size).clone()
        else:
            joined = torch.stack(list(spec_by_env))
        for name, spec in joined.items():
            setattr(self, name, spec)

    def _find_nested_shapes(self) -> dict[str | Key, torch.Size]:
        """Return the shape of each nested output that has batch dimensions of its own, such as a group of agents."""
        shapes = {}
        for composite in self.output_spec.values():
            for key, spec in composite.items(include_nested=True):
                if isinstance(spec, Composite) and spec.shape != self.batch_size:
                    shapes[key] = spec.shape
        return shapes

    def _reset_mask(self, tensordict: TensorDictBase) -> Array | None:
        """Return which envs have any reset flag set, or None if there are no flags and so all are to be reset."""
        masks = []
        for key in self.reset_keys:
            flags = tensordict.get(key, None)
            if flags is not None:
                masks.append(self._any_in_each_env(flags))
        if not masks:
            return None
        return functools.reduce(np.logical_or, masks)

    def _any_in_each_env(self, flags: torch.Tensor) -> Array:
        return flags.reshape(self.num_workers, -1).any(1).numpy(force=True)

    def _without_rewards(self, tensors: Values) -> Values:
        return {key: tensor for key, tensor in tensors.items() if key not in self._reward_keys_as_tuples}

    def _to_tensordict(self, tensors: Values, non_tensors: TensorDictBase | None) -> TensorDictBase:
        results = unchecked_tensordict(nest(tensors), self.batch_size)
        for key, shape in self._nested_shapes.items():
            nested = results.get(key, None)
            if nested is not None:
                nested.batch_size = shape
        if non_tensors is not None:
            results.update(non_tensors)
        if self.device is None:
            return results
        return results.to(self.device)


def _start_envs(
    makers: Sequence[EnvMaker], env_kwargs: Sequence[EnvKwargs], num_threads: int, in_this_process: bool
) -> WorkerEnvBatch:
    """Envs that are built alike share one builder, which shows the `VectorEnv` that they are."""
    distinct: dict[tuple[int, int], Callable[[], WorkerEnv]] = {}
    builders = []
    for maker, kwargs in zip(with_copies_reseeded(makers), env_kwargs, strict=True):
        identity = (id(maker), id(kwargs) if kwargs else 0)
        if identity not in distinct:
            distinct[identity] = functools.partial(_build_worker_env, maker, kwargs, num_threads)
        builders.append(distinct[identity])
    return WorkerEnvBatch(builders, in_this_process)


# The functions below run in the workers.


def _build_worker_env(maker: EnvMaker, kwargs: EnvKwargs, num_threads: int) -> WorkerEnv:
    if num_threads != 1:
        torch.set_num_threads(num_threads)
    env = build_env(maker, kwargs)
    if is_bare_gym_env(env):
        return GymWorkerEnv(env)
    return TensorDictWorkerEnv(env)


def _set_env_seed(env: EnvBase, seed: int | None, static_seed: bool, owns_process: bool) -> int | None:
    if seed is not None and owns_process:
        torch.manual_seed(seed)
        np.random.seed(seed)
    next_seed: int | None = env.set_seed(seed, static_seed=static_seed)
    return next_seed
