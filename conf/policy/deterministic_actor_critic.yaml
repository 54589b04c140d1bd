_target_: rollspec.policies.deterministic_actor_critic
encoder: null  # your own, such as my_module.MyEncoder, or a dict of those by the observation's keys
hidden_sizes: [256, 256]
activation: relu
exploration_noise: 0.1  # as a share of half the action's range
normalize_observations: null  # true or false; null is false
in_keys: null  # the observation's keys to read; null is all but counters
