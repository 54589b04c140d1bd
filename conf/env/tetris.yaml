defaults: [base, _self_]

id: rollspec.envs.Tetris
kwargs: {hole_penalty: 0.5, max_pieces: 500}
