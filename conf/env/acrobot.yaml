defaults: [base, _self_]

id: Acrobot-v1
