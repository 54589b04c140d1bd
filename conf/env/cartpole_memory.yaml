# CartPole with both velocities hidden.
defaults: [base, _self_]

id: CartPole-v1
wrappers:
  - {id: rollspec.envs.KeepEntries, kwargs: {indices: [0, 2]}}
