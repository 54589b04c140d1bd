# The fields of an EnvRecipe.
id: ???
kwargs: {}
wrappers: []
imports: []
environ: {}
batched: false
isolated: false
seed_each_episode: false
