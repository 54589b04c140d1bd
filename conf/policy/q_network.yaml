_target_: rollspec.policies.q_network
encoder: null  # your own, such as my_module.MyEncoder, or a dict of those by the observation's keys
hidden_sizes: null  # [256, 256], or none if the observation is one image
activation: relu
normalize_observations: null  # true or false; null is false
masked: true
in_keys: null  # the observation's keys to read; null is all but counters
