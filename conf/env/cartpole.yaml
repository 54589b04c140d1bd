defaults: [base, _self_]

id: CartPole-v1
