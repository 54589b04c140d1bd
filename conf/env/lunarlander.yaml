defaults: [base, _self_]

id: LunarLander-v3
