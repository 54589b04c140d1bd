"""Seconds to specs, a policy and a batch, for an env that is slow to start: python benchmarks/lux_startup.py"""

import tempfile
import time

from rollspec.collectors import MultiSyncCollector
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecRegistry

if __name__ == "__main__":
    recipe = EnvRecipe("rollspec.envs.lux", environ={"JAX_PLATFORMS": "cpu"})
    print("| cache | to specs, s | to a built policy, s | to the first batch, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            start, seconds = time.perf_counter(), []
            options = {"policy_factory": actor_critic, "num_envs": 2, "frames_per_batch": 2}
            with MultiSyncCollector(recipe, registry=SpecRegistry(folder), **options) as collector:
                for stage in (lambda c: c.specs, lambda c: c.policy, lambda c: next(iter(c))):
                    stage(collector)
                    seconds.append(f"{time.perf_counter() - start:.2f}")
            print("|", " | ".join([cache, *seconds]), "|")
