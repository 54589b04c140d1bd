_target_: rollspec.policies.soft_actor_critic
encoder: null  # your own, such as my_module.MyEncoder, or a dict of those by the observation's keys
hidden_sizes: [256, 256]
activation: relu
normalize_observations: null  # true or false; null is false
in_keys: null  # the observation's keys to read; null is all but counters
