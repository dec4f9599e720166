# @package _global_
task: {label_smoothing: 0.1, input_noise: 0.5}
data: {min_epoch: 640}
model: {stored_neighbours: true, convolution: 3, pooled: true, dropout: 0.2}
trainer: {max_epochs: 20}
