defaults: [base, _self_]

id: ALE/Pong-v5
kwargs: {frameskip: 1, repeat_action_probability: 0.0}
wrappers:
  - id: gymnasium.wrappers.AtariPreprocessing  # no-ops, skip of 4, grey, 84x84
  - {id: gymnasium.wrappers.FrameStackObservation, kwargs: {stack_size: 4}}
