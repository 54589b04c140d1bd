_target_: torchrl.record.loggers.MLFlowLogger
exp_name: rollspec
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,'sqlite:///${hydra:runtime.cwd}/mlflow.db'}
