_target_: rollspec.policies.actor_critic
encoder: null  # your own, such as my_module.MyEncoder, or a dict of those by the observation's keys
hidden_sizes: null  # [64, 64], or none if the observation is one image
activation: tanh
recurrent: null  # lstm or gru
recurrent_size: 64
previous_action: false
normalize_observations: false
masked: true
score_rows: false
in_keys: null  # the observation's keys to read; null is all but counters
share_weights: true  # with several agents: among those of a group
central_critic: false  # with several agents: true is MAPPO, false is IPPO
