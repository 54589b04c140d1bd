_target_: rollspec.policies.soft_actor_critic
hidden_sizes: [256, 256]
activation: relu
in_keys: null  # the observation's keys to read; null is all but counters
