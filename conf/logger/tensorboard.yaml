_target_: torchrl.record.loggers.TensorboardLogger
exp_name: tensorboard
log_dir: ${hydra:runtime.output_dir}
