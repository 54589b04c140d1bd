defaults: [base, _self_]

id: Hopper-v5
