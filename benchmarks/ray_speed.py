"""RayCollector beside the local collector on the same cores, and the driver's cost: python benchmarks/ray_speed.py"""

import statistics
import time

from arena import ratio, spread
from contestants import rate
from workloads import STEPS, WORKLOADS

from rollspec.collectors import MultiSyncCollector, RayCollector
from rollspec.common.machine import usable_cores
from rollspec.policies import actor_critic

if __name__ == "__main__":
    cores = usable_cores()
    print("| | local, frames/s | Ray, frames/s | share | MB a batch | seconds a batch | driver's CPU seconds |")
    print("|---|---|---|---|---|---|---|")
    for name in ("HalfCheetah", "Pong"):
        workload = WORKLOADS[name]
        options = {
            "policy_factory": actor_critic,
            "num_envs": workload.num_envs,
            "frames_per_batch": workload.num_envs * STEPS,
        }
        with (
            MultiSyncCollector(workload.make, num_workers=cores, **options) as local,
            RayCollector(workload.make, num_actors=cores, **options) as remote,
        ):
            streams = [(batch.numel() for batch in collector) for collector in (local, remote)]
            megabytes = [next(iter(collector)).bytes() / 1e6 for collector in (local, remote)][1]
            rates, costs = [[], []], []
            for _ in range(9 if workload.inputs else 3):
                rates[0].append(rate(streams[0], 1))
                began, frames = time.process_time(), remote.stats()["batches"]
                rates[1].append(rate(streams[1], 1))
                costs.append((time.process_time() - began) / (remote.stats()["batches"] - frames))
        seconds = options["frames_per_batch"] / statistics.median(rates[1])
        cells = [
            spread(rates[0]),
            spread(rates[1]),
            f"{ratio(*rates[::-1]):.0%}",
            f"{megabytes:.1f}",
            f"{seconds:.2f}",
        ]
        print("|", " | ".join([name, *cells, f"{statistics.median(costs):.4f}"]), "|", flush=True)
