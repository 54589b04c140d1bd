defaults: [base, _self_]

id: rollspec.envs.lux
kwargs: {opponents: [random]}
environ: {JAX_PLATFORMS: cpu}
