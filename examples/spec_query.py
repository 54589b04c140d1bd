"""Read an env's specs. Only the first run builds the env, and that in another process."""

from rollspec.specs import EnvRecipe, SpecRegistry

registry = SpecRegistry()
print(registry.get("Pendulum-v1").action_space)

stacked = EnvRecipe("CartPole-v1", wrappers=[("gymnasium.wrappers.FrameStackObservation", {"stack_size": 4})])
registry.register("stacked-cartpole", stacked)
specs = registry.get("stacked-cartpole")
print(specs.observation_space.shape)
print(specs.action_spec)  # TorchRL's; torch is imported only now
