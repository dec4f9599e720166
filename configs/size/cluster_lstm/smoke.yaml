# @package _global_
data: {generated: {count: 200, steps: 8, features: 3, classes: 3, ragged: true}, batch_size: 24, min_epoch: 1}
model: {hidden: 16}
trainer: {max_epochs: 2}
