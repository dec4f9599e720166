# @package _global_
data:
  generated: {count: 1536, steps: 28, features: 28, classes: 10, ragged: false}
  val_fraction: 0.6667
  batch_size: 128
  val_batch_size: 256
memory: {budget: 8GiB}
trainer: {max_epochs: 5}
refit: 0.0
