"""What an env is, as data: how to build it, the form of its observations and actions, and a cache of the latter.

Start at `SpecRegistry.get`, in `registry.py`. Importing this package does not import torch.

- How to build an env: `recipe.py` is the data, `source.py` is a recipe or a function that is ready to build, and
  `transfer.py` sends that to another process. They use `frozen_data.py`, `import_paths.py` and `building.py`.
- The specs: `env_specs.py` is the public value. The rest of rollspec sees it as `spec_leaves.py`, which is made of
  `leaves.py` and `masks.py`. Its other forms are in `space_json.py`, `torch_specs.py`, `spec_table.py` and
  `differences.py`.
- Reading specs from a live env: `describe.py`, with `live_envs.py` and `agents.py`. `probe.py` does it in a subprocess.
- The cache: `registry.py`, over `store.py`, `cache_keys.py`, `versions.py`, `names.py` and `exported_specs.py`.
"""

from .env_specs import EnvSpecs
from .errors import SpecMismatchError
from .recipe import EnvRecipe
from .registry import SpecRegistry
from .source import EnvSource

__all__ = ["EnvRecipe", "EnvSource", "EnvSpecs", "SpecMismatchError", "SpecRegistry"]
