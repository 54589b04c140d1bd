defaults: [base, _self_]

id: rollspec.envs.BitFlip
kwargs: {num_bits: 15}
