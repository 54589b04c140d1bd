defaults: [base, _self_]

id: mpe2.simple_spread_v4:parallel_env
