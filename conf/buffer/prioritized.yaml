# @package algo.buffer
_target_: rollspec.training.PrioritizedBuffer
_partial_: true
alpha: 0.6
beta: 0.4  # it rises to 1 over the run
