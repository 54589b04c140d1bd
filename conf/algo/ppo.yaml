# RL Baselines3 Zoo's settings for CartPole, with normalised rewards so that they suit other small envs.
# With those, its lmbda of 0.8 leaves some seeds short of 500.
_target_: rollspec.training.PPO
lr: 1e-3
weight_decay: 0.0
epochs: 20
target_kl: null
minibatch_size: 256
gamma: 0.98
lmbda: 0.95
clip_epsilon: 0.2
entropy_coeff: 0.0
critic_coeff: 0.5
max_grad_norm: 0.5
schedules:  # constant, linear, cosine or {kind, warmup, end}, for any of the numbers that can be tuned live
  lr: linear
  clip_epsilon: linear
  entropy_coeff: constant
normalize_advantage: true
normalize_rewards: true
reward_weights: null
sequence_length: null
accumulation: 1
mixed_precision: false
compile: auto
