defaults: [base, _self_]

id: torchrl.envs.VmasEnv
kwargs: {scenario: navigation, max_steps: 100}
batched: true
