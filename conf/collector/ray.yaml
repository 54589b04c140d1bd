defaults: [local, _self_]

_target_: rollspec.collectors.RayCollector
address: null  # an existing cluster's; null embeds one on this machine
num_actors: 2
cpus_per_actor: 1
gpus_per_actor: 0
num_workers: null  # for each actor: its CPUs
