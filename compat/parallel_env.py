"""TorchRL's `ParallelEnv`. It reads and writes TensorDicts, and a `WorkerEnvBatch` runs its envs."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torchrl.envs
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from ..common.arguments import whole_number
from ..common.internals import unchecked_tensordict
from ..common.keys import Key, Values, as_key, nest
from .env_setup import build_env, load_env_state
from .gym_worker_env import GymWorkerEnv, is_bare_gym_env
from .torchrl_arguments import EnvKwargs, EnvMaker, ParallelEnvArguments, per_worker, read_arguments, signature_of
from .worker_env import Array, Arrays, TensorDictWorkerEnv, WorkerEnv
from .worker_env_batch import WorkerEnvBatch


class ParallelEnv(EnvBase):
    """Takes the arguments of `torchrl.envs.ParallelEnv`. Each env is built once, in its worker.

    Each has a process of its own, as in TorchRL, except that gymnasium's own envs share one for each core.

    Raises:
        EnvError: An env raised, died, hung, or returned a value that is not finite or does not fit its spec.
    """

    @signature_of(torchrl.envs.ParallelEnv)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # This asks for a lambda to be made picklable, which it always is here.
        kwargs.pop("auto_wrap_envs", None)
        arguments = read_arguments(ParallelEnvArguments, torchrl.envs.ParallelEnv, args, kwargs)
        num_workers = whole_number("num_workers", arguments.num_workers, 1)
        makers = per_worker("create_env_fn", arguments.create_env_fn, num_workers)
        env_kwargs = per_worker("create_env_kwargs", arguments.create_env_kwargs, num_workers)

        builders = _worker_env_builders(makers, env_kwargs, arguments.num_sub_threads)
        in_this_process = arguments.serial_for_single and num_workers == 1
        start_envs = functools.partial(WorkerEnvBatch, builders, in_this_process)
        envs = start_envs()

        first = envs.descriptions[0]
        device = arguments.device if arguments.device else first.device
        super().__init__(device=device, batch_size=[num_workers, *first.batch_size])
        self._set_specs([description.input_spec for description in envs.descriptions])
        self._set_specs([description.output_spec for description in envs.descriptions])

        self.num_workers = num_workers
        self.create_env_fn = makers
        self.create_env_kwargs = env_kwargs
        self.is_gym = envs.is_gym
        self.is_closed = False
        self._start_envs = start_envs
        self._envs: WorkerEnvBatch | None = envs  # It is None once closed, and in a copy that has not been used.
        self._reward_keys_as_tuples = {as_key(key) for key in self.reward_keys}
        self._nested_shapes = self._find_nested_shapes()
        self._state_keys_in_outputs = [key for key in envs.input_names if key in envs.output_names]

    def start(self) -> None:
        """Build the envs again after `close`. Any use does that too."""
        self._running_envs()

    def step_arrays(self, action: Array) -> Arrays:
        """If `is_gym`, take a step and return the entries of "next" as arrays, with no TensorDict."""
        return self._running_envs().step_arrays(action)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed each env with what the one before it returned, as TorchRL does."""
        for index in range(self.num_workers):
            set_env_seed = functools.partial(_set_env_seed, seed=seed, static_seed=static_seed)
            seed = self._running_envs().apply_to_one(index, set_env_seed)
        return seed

    def state_dict(self, *args: Any, **kwargs: Any) -> OrderedDict[str, Any]:
        """Return the state of each worker's transforms."""
        states = self._call_env_method("state_dict")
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
        try:
            return super().__getattr__(name)
        except AttributeError:
            from_envs = self._attribute_of_envs(name)
            if from_envs is None:
                raise
            return from_envs

    def _attribute_of_envs(self, name: str) -> list[Any] | Callable[..., list[Any]] | None:
        """Return None unless the envs are running, and all have this attribute."""
        envs: WorkerEnvBatch | None = vars(self).get("_envs")
        if envs is None or name.startswith("_") or hasattr(EnvBase, name):
            return None
        attributes = envs.apply(functools.partial(_read_attribute, name=name))
        if not all(attribute.exists for attribute in attributes):
            return None
        if any(attribute.is_method for attribute in attributes):
            return functools.partial(self._call_env_method, name)
        return [attribute.value for attribute in attributes]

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
            self._envs = self._start_envs()
            self.is_closed = False
        return self._envs

    def _call_env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._running_envs().apply(operator.methodcaller(name, *args, **kwargs))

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


def _worker_env_builders(
    makers: Sequence[EnvMaker], env_kwargs: Sequence[EnvKwargs], num_threads: int
) -> list[Callable[[], WorkerEnv]]:
    """Return a builder for each env. Envs that are built alike share one, which shows the `VectorEnv` that they are."""
    distinct: dict[tuple[int, int], Callable[[], WorkerEnv]] = {}
    builders = []
    for maker, kwargs in zip(makers, env_kwargs, strict=True):
        identity = (id(maker), id(kwargs))
        if identity not in distinct:
            distinct[identity] = functools.partial(_build_worker_env, maker, kwargs, num_threads)
        builders.append(distinct[identity])
    return builders


# The functions below run in the workers.


def _build_worker_env(maker: EnvMaker, kwargs: EnvKwargs, num_threads: int) -> WorkerEnv:
    if num_threads != 1:
        torch.set_num_threads(num_threads)
    env = build_env(maker, kwargs)
    if is_bare_gym_env(env):
        return GymWorkerEnv(env)
    return TensorDictWorkerEnv(env)


def _set_env_seed(env: EnvBase, seed: int | None, static_seed: bool) -> int | None:
    if seed is not None:
        torch.manual_seed(seed)
        np.random.seed(seed)
    next_seed: int | None = env.set_seed(seed, static_seed=static_seed)
    return next_seed


class _Attribute(NamedTuple):
    """What an env has under some name. A method stays in the worker, so it has no `value`."""

    exists: bool
    is_method: bool = False
    value: Any = None


def _read_attribute(env: EnvBase, name: str) -> _Attribute:
    if not hasattr(env, name):
        return _Attribute(exists=False)
    value = getattr(env, name)
    if callable(value):
        return _Attribute(exists=True, is_method=True)
    return _Attribute(exists=True, value=value)
