defaults: [base, _self_]

id: mpe2.simple_push_v3:parallel_env
