defaults: [base, _self_]

id: rollspec.envs.procgen
kwargs: {game: CoinrunEasy-v0, level: null}
batched: true
