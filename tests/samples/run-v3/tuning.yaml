# Uncomment a line, change it and save: it holds from the next batch on, in place of any schedule.
# Each change is logged in tuning.csv. Removing a line leaves its value as it is.
# lr: 0.001
# weight_decay: 0.0
# gamma: 0.98
# lmbda: 0.95
# clip_epsilon: 0.2
# entropy_coeff: 0.0
# critic_coeff: 0.5
# env:
#   any_attribute: 1.0
