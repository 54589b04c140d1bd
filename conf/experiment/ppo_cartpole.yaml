# @package _global_
# The groups' own defaults are this experiment's settings, so that `algo=` or `env=` can replace one.
total_frames: 99_840  # the whole batches within 100k
