"""OmegaConf resolvers, with which a config gives a network the sizes of an env's observation and action."""

from __future__ import annotations

from ..specs import EnvSpecs, SpecRegistry
from .env_argument import env_from_argument, recipe_from_config


def register_resolvers() -> None:
    """Give OmegaConf `${rollspec.observation_size:ENV}` and `${rollspec.action_size:ENV}`, as `rollspec train` does."""
    from omegaconf import OmegaConf  # Every command imports this module, and most do not need OmegaConf.

    OmegaConf.register_new_resolver("rollspec.observation_size", _observation_size, replace=True)
    OmegaConf.register_new_resolver("rollspec.action_size", _action_size, replace=True)


def _observation_size(env: object, key: str | None = None) -> int:
    return _specs_of(env).observation_size(key)


def _action_size(env: object, key: str | None = None) -> int:
    return _specs_of(env).action_size(key)


def _specs_of(env: object) -> EnvSpecs:
    """`env` is an id, a recipe's config, or a list whose first item is one. It is built only if it is not cached."""
    from omegaconf import OmegaConf

    if OmegaConf.is_config(env):
        env = OmegaConf.to_container(env, resolve=True)
    if isinstance(env, list) and env:
        env = env[0]
    if isinstance(env, str):
        return SpecRegistry().get(env_from_argument(env))
    return SpecRegistry().get(recipe_from_config(env))
