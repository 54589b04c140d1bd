# @package algo.buffer
_target_: rollspec.training.HindsightBuffer
_partial_: true
relabel_fraction: 0.8
