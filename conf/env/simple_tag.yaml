defaults: [base, _self_]

id: mpe2.simple_tag_v4:parallel_env
