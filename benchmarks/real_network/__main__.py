"""Ray and torchrun across two hosts, whose link is slowed, cut and restored: python benchmarks/real_network [PART ...]

It needs root, Linux and iproute2. It exits with an error at a wrong row, a hang, or a run that ends with other weights.
"""

import argparse
import importlib

import hosts

PARTS = {
    "ray-speed": ("on_ray", "measure_speed"),
    "ray-cuts": ("on_ray", "cut_collection"),
    "ray-resume": ("on_ray", "cut_training"),
    "torchrun-speed": ("on_torchrun", "measure_speed"),
    "torchrun-cuts": ("on_torchrun", "cut_training"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
parts = parser.parse_args().parts or list(PARTS)
if unknown := set(parts) - set(PARTS):
    parser.error(f"there is no part {min(unknown)}")

hosts.become_host_a()
link = hosts.Link(hosts.Host.this(), hosts.Host.another())
for part in parts:
    print(f"== {part}", flush=True)
    module, function = PARTS[part]
    getattr(importlib.import_module(module), function)(link)  # Only now, since importing torch takes seconds.
