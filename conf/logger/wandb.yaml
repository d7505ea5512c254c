_target_: lightning.pytorch.loggers.WandbLogger
project: ${task_name}
offline: false
