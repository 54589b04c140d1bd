"""What an env is: its recipe, its specs, and the registry that caches them. Imports no torch."""

from .env_specs import EnvSpecs
from .errors import SpecMismatchError
from .recipe import EnvRecipe
from .registry import SpecRegistry

__all__ = ["EnvRecipe", "EnvSpecs", "SpecMismatchError", "SpecRegistry"]
