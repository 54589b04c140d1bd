_target_: rollspec.collectors.MultiSyncCollector
num_envs: 8
num_workers: null  # the usable cores
frames_per_batch: 256
device: cpu
inference: auto
cudagraph_policy: false
overlap: false  # collect the next batch while the learner works
reset_options: {}
info_keys: []
init_random_frames: 0
step_timeout: 300
startup_timeout: 600
max_restarts: 0
