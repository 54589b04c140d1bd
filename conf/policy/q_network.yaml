_target_: rollspec.policies.q_network
hidden_sizes: null  # [256, 256], or none if the observation is one image
activation: relu
masked: true
in_keys: null  # the observation's keys to read; null is all but counters
