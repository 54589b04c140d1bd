"""What an env is: its recipe, its specs, and the registry that caches them. Imports no torch."""

from .env_specs import EnvSpecs
from .errors import SpecMismatchError
from .recipe import EnvRecipe
from .registry import SpecRegistry
from .source import EnvSource

__all__ = ["EnvRecipe", "EnvSource", "EnvSpecs", "SpecMismatchError", "SpecRegistry"]
