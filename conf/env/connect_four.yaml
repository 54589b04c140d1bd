defaults: [base, _self_]

id: rollspec.envs.TwoPlayer
kwargs:
  game: pettingzoo.classic.connect_four.connect_four:raw_env
  opponents: [random]
  screen_scaling: 3
