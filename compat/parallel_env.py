"""TorchRL's `ParallelEnv`, over a `VectorEnv`."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torchrl.envs
from tensordict import TensorDictBase, lazy_stack
from torchrl.data import Composite
from torchrl.envs import EnvBase

from ..collectors import VectorEnv
from ..common.arguments import whole_number
from ..common.internals import unchecked_tensordict
from ..common.keys import Values, as_key, nest
from ..specs import SpecMismatchError
from .torchrl_arguments import bind, each, signature_of
from .worker_env import FLAG_KEYS, FLAGS, OTHERS, STEPS, build_member, load_env_state

_SUPPORTED = ("num_workers", "create_env_fn", "create_env_kwargs", "device", "serial_for_single", "num_sub_threads")
_TRUE = {"metadata_from_workers": [True], "use_buffers": [True], "daemon": [True]}


class ParallelEnv(EnvBase):
    """Takes the arguments of `torchrl.envs.ParallelEnv`. Each env is built once, in its worker.

    Each has a process of its own, as in TorchRL, except that gymnasium's own envs share one for each core.

    Raises:
        EnvError: An env raised, died, hung, or returned a value that is not finite or does not fit its spec.
    """

    _envs: Any

    @signature_of(torchrl.envs.ParallelEnv)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("auto_wrap_envs", None)  # that a lambda be made picklable, which it always is
        given = bind(torchrl.envs.ParallelEnv, args, kwargs, _SUPPORTED, _TRUE)
        count = whole_number("num_workers", given.num_workers, 1)
        makers, keywords = (each(getattr(given, name), count, name) for name in ("create_env_fn", "create_env_kwargs"))
        builders: dict[tuple[int, int], Any] = {}
        for maker, own in zip(makers, keywords, strict=True):
            builders.setdefault(
                (id(maker), id(own)), functools.partial(_build, maker, own or {}, given.num_sub_threads)
            )
        sources = [builders[id(maker), id(own)] for maker, own in zip(makers, keywords, strict=True)]
        workers = 0 if given.serial_for_single and count == 1 else "each"
        self.__dict__.update(
            _open=(start := functools.partial(_open, sources, workers)), _envs=start(), num_workers=count
        )
        self.__dict__.update(create_env_fn=makers, create_env_kwargs=keywords)
        first, *others = self._envs.call("describe")
        if any(other["inputs"] != first["inputs"] or other["outputs"] != first["outputs"] for other in others):
            self._envs.close()
            raise SpecMismatchError("the envs have different keys, and rollspec's ParallelEnv needs the same in all")
        super().__init__(device=given.device or first["device"], batch_size=[count, *first["batch_size"]])
        for side in ("input_spec", "output_spec"):
            same = all(other[side] == first[side] for other in others)
            specs: Any = (
                first[side].expand(self.batch_size).clone()
                if same
                else torch.stack([d[side] for d in (first, *others)])
            )
            for name, spec in specs.items():
                setattr(self, name, spec)
        self._inputs, self._outputs, self.is_gym = first["inputs"], first["outputs"], first["is_gym"]
        self._every, self._last = np.ones(count, bool), Values()
        parts = (item for side in self.output_spec.values() for item in side.items(True))
        # Such as a group of agents.
        self._nested = [(key, p.shape) for key, p in parts if isinstance(p, Composite) and p.shape != self.batch_size]
        self._rewards = set(map(as_key, self.reward_keys))
        self.is_closed = False

    def start(self) -> None:
        """Build the envs again after `close`. Any use does that too."""
        if self._envs is None:
            self._envs, self._last, self.is_closed = self._open(), {}, False

    def _on_envs(self, function: Callable[..., Any], *args: Any, index: int | None = None) -> list[Any]:
        self.start()
        return list(self._envs.call("on_env", index, function, *args))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        self.start()
        if tensordict is not None and self._last:
            masks = [mask for key in self.reset_keys if (mask := tensordict.get(key, None)) is not None]
            rows: Any = sum(mask.reshape(self.num_workers, -1).any(1) for mask in masks) if masks else None
            if rows is not None and not rows.any():
                return self._result(
                    {key: value.clone() for key, value in self._last.items() if key not in self._rewards}, {}
                )
            kwargs |= {} if rows is None else {"reset_mask": rows.bool().numpy(force=True)}
        if tensordict is not None and not self.is_gym and not tensordict.is_empty():
            kwargs["given"] = tensordict.cpu()
        observations, infos = self._envs.reset(options=kwargs)
        values = self._values(observations)
        return self._result({key: value for key, value in values.items() if key not in self._rewards}, infos)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._last:
            raise RuntimeError("call reset() before the first step")
        steps = tensordict.get("_step", None)
        actions = {
            STEPS: self._every if steps is None else steps.reshape(self.num_workers, -1).any(1).numpy(force=True)
        }
        for key, name in self._inputs.items():
            value = tensordict.get(key, self._last.get(key))
            if value is None:
                value = self.full_state_spec[key].zero() if key in self.full_state_spec else tensordict[key]
            box = self._envs.action_space[name]
            actions[name] = value.numpy(force=True).reshape(box.shape).astype(box.dtype, copy=False)
        observations, rewards, _, _, infos = self._envs.step(actions)
        values = self._values(observations)
        if self.is_gym:
            values["reward",] = torch.from_numpy(rewards.astype(np.float32)[:, None])
        result = self._result(values, infos)
        # What the policy has written under `next`, such as its state, stands where a primer would only copy the old.
        if not self.is_gym and (written := tensordict.get("next", None)) is not None:
            result.update(written.select(*(key for key in self._inputs if key in self._outputs), strict=False))
        return result

    def step_arrays(self, action: Any) -> dict[str, Any]:
        """If `is_gym`: the entries of `next`, with no TensorDict."""
        action = action.astype(self._envs.single_action_space["action"].dtype, copy=False)
        arrays, rewards, *_ = self._envs.step({"action": action, STEPS: self._every})
        flags = zip((name for (name,) in FLAG_KEYS), arrays.pop(FLAGS).T[..., None].copy(), strict=True)
        return {**arrays, **dict(flags), "reward": rewards.astype(np.float32)[:, None]}

    def _values(self, observations: Mapping[str, Any]) -> Values:
        values = self._last = {key: torch.from_numpy(observations[name]) for key, name in self._outputs.items()}
        if self.is_gym:
            values.update(zip(FLAG_KEYS, map(torch.from_numpy, observations[FLAGS].T[..., None].copy()), strict=True))
        return values

    def _result(self, values: Values, infos: Mapping[str, Any]) -> TensorDictBase:
        result = unchecked_tensordict(nest(values), self.batch_size)
        for key, shape in self._nested:
            if (part := result.get(key, None)) is not None:
                part.batch_size = shape
        if OTHERS in infos:
            known = self.__dict__.setdefault("_others", {})
            known |= {index: others[0] for index, others in enumerate(infos[OTHERS]) if others is not None}
            result.update(lazy_stack([known[index] for index in range(self.num_workers)]).contiguous())
        return result if self.device is None else result.to(self.device)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed each env with what the one before it returned, as TorchRL does."""
        for index in range(self.num_workers):
            seed = self._on_envs(_set_seed, seed, static_seed, index=index)[index]
        return seed

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def state_dict(self, *args: Any, **kwargs: Any) -> OrderedDict[str, Any]:
        """The state of each worker's transforms."""
        states = self._on_envs(operator.methodcaller("state_dict"))
        return OrderedDict((f"worker{index}", state) for index, state in enumerate(states))

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        for index in range(self.num_workers):
            state = state_dict[f"worker{index}"] if "worker0" in state_dict else state_dict
            self._on_envs(load_env_state, state, kwargs, index=index)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs, self.is_closed = None, True

    def __getattr__(self, name: str) -> Any:
        """The envs' own attributes, as a list with one for each; or their method, which then returns such a list."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or hasattr(EnvBase, name) or "is_closed" not in vars(self) or self._envs is None:
                raise
            if None in (found := self._on_envs(_attribute, name)):
                raise
        if any(is_method for is_method, _ in found):
            return lambda *args, **kwargs: self._on_envs(operator.methodcaller(name, *args, **kwargs))
        return [value for _, value in found]

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a collector's worker, starts envs of its own."""
        return {**super().__getstate__(), "_envs": None, "_last": {}}

    def __repr__(self) -> str:
        return f"ParallelEnv(num_workers={self.num_workers}, batch_size={list(self.batch_size)})"


def _build(make: Any, kwargs: Mapping[str, Any], threads: int) -> Any:
    if threads != 1:
        torch.set_num_threads(threads)
    return build_member(make, kwargs)


def _open(sources: list[Any], workers: Any) -> VectorEnv:
    envs = VectorEnv(sources, num_workers=workers)
    envs.set_attr("index", list(range(len(sources))))
    return envs


def _set_seed(env: EnvBase, seed: int | None, static_seed: bool) -> Any:
    if seed is not None:
        torch.manual_seed(seed)
        np.random.seed(seed)
    return env.set_seed(seed, static_seed=static_seed)


def _attribute(env: EnvBase, name: str) -> tuple[bool, Any] | None:
    if not hasattr(env, name):
        return None
    return (True, None) if callable(value := getattr(env, name)) else (False, value)
