defaults: [base, _self_]

id: rollspec.envs.gymnax
kwargs: {game: Breakout-MinAtar}
batched: true
