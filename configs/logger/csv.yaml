# @package _global_
logger:
  csv:
    _target_: pytorch_lightning.loggers.CSVLogger
    save_dir: .  # relative to the run's folder
    name: csv
