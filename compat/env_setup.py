"""Building the user's TorchRL env, adding the transforms that a collector asks for, and loading its state."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torchrl.envs import EnvBase, InitTracker, StepCounter, TransformedEnv

from ..common.keys import Key, as_key
from ..common.pickling import find_reachable
from ..common.seeds import draw_seed
from ..common.torchrl_conventions import primers_of
from ..common.transform_statistics import note_initial_statistics, note_loaded_statistics
from .rollout_options import RolloutOptions
from .torchrl_arguments import EnvKwargs, EnvMaker, UserPolicy


def build_env(maker: EnvMaker, kwargs: EnvKwargs) -> EnvBase:
    """Return the env that a `create_env_fn` is, or builds."""
    if isinstance(maker, EnvBase):
        if kwargs:
            _update_kwargs(maker, kwargs)
        return maker
    env = maker(**kwargs) if kwargs else maker()
    if not isinstance(env, EnvBase):
        raise TypeError(f"create_env_fn must return a TorchRL env, not a {type(env).__name__}. Wrap it in GymWrapper.")
    return env


def _update_kwargs(env: EnvBase, kwargs: Mapping[str, Any]) -> None:
    """A `SerialEnv` or a `ParallelEnv` has yet to build the envs inside it. No other env can take the keywords."""
    if not hasattr(type(env), "update_kwargs"):
        raise ValueError("create_env_kwargs is for a function that builds the env, and this env is already built")
    env.update_kwargs(kwargs)


def with_copies_reseeded(makers: Sequence[EnvMaker]) -> list[EnvMaker]:
    """Seed the later copies of an env object that several workers get, or all would play the same episodes.

    The maker may be that object, or a function that returns it, as `lambda: env` does.
    """
    distinct = {id(maker): maker for maker in makers}
    envs_by_maker = {key: find_reachable(maker, (EnvBase,)) for key, maker in distinct.items()}
    already_sent: set[EnvBase] = set()
    reseeded: list[EnvMaker] = []
    for maker in makers:
        copies = [env for env in envs_by_maker[id(maker)] if env in already_sent]
        already_sent.update(envs_by_maker[id(maker)])
        reseeded.append(functools.partial(_build_and_reseed, maker, copies) if copies else maker)
    return reseeded


def _build_and_reseed(maker: EnvMaker, copies: Sequence[EnvBase], /, **kwargs: Any) -> EnvBase:
    """A function may hold an env only to read its specs, and build a new one. That one is left as it is."""
    env = build_env(maker, kwargs)
    if any(part is copy for part in env.modules() for copy in copies):
        env.set_seed(draw_seed())
    return env


def build_collector_env(maker: EnvMaker, kwargs: EnvKwargs, options: RolloutOptions) -> EnvBase:
    """Build a collector's env, on its device and under the transforms that the options ask for."""
    env = build_env(maker, kwargs)
    note_initial_statistics(env)

    if options.version_tracker is not None:
        env = env.append_transform(options.version_tracker)
    if options.devices.env is not None:
        env = env.to(options.devices.env)
    if options.max_frames_per_traj is not None and options.max_frames_per_traj > 0:
        env = _with_step_limit(env, int(options.max_frames_per_traj))
    if options.set_truncated and not truncated_keys(env):
        raise ValueError("set_truncated needs an env that has a 'truncated' key. Call env.add_truncated_keys().")
    return env


def _with_step_limit(env: EnvBase, max_steps: int) -> EnvBase:
    if any("step_count" in as_key(key) for key in env.observation_keys):
        raise ValueError("the env already has a StepCounter. Give that the limit, in place of max_frames_per_traj.")
    return TransformedEnv(env, StepCounter(max_steps=max_steps))


def truncated_keys(env: EnvBase) -> list[Key]:
    """Return the keys of the env's `truncated` flags, at every depth."""
    keys = [as_key(key) for key in env.done_keys]
    return [key for key in keys if key[-1] == "truncated"]


def with_policy_transforms(env: EnvBase, policy: UserPolicy) -> EnvBase:
    """Add the transforms that carry the policy's recurrent state, where the env lacks them."""
    for primer in primers_of(policy):
        if "is_init" not in env.observation_keys:
            env = env.append_transform(InitTracker())
        state_keys = set(primer.primers.keys(include_nested=True, leaves_only=True))
        if not state_keys.issubset(env.observation_keys):
            env = env.append_transform(primer.clone())
    return env


def load_env_state(env: EnvBase, state: Mapping[str, Any], **kwargs: Any) -> None:
    """Load the state, whose statistics then count as common to all copies of the env, and not as seen by this one."""
    env.load_state_dict(state, **kwargs)
    note_loaded_statistics(env)
