defaults: [base, _self_]

id: rollspec.envs.mario
kwargs: {game: SuperMarioBros-1-1-v0, moves: SIMPLE_MOVEMENT}
wrappers:
  - id: gymnasium.wrappers.GrayscaleObservation  # first: it also copies the array that the emulator reuses
  - {id: gymnasium.wrappers.MaxAndSkipObservation, kwargs: {skip: 4}}
  - {id: gymnasium.wrappers.ResizeObservation, kwargs: {shape: [84, 84]}}
  - {id: gymnasium.wrappers.FrameStackObservation, kwargs: {stack_size: 4}}
