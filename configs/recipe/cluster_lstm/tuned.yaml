# @package _global_
task:
  _target_: cluster_lstm.tuned.AugmentedClassifier
  label_smoothing: 0.1
  time_warp: 0.09            # the farthest that a step moves, as a share of the length, if that suits the data
  mixup: 0.4                 # how far each sequence is blended with another, as Beta's α; 0 mixes nothing
data: {min_epoch: 640}
model:
  _target_: cluster_lstm.tuned.ResidualClusterLSTM
  cell_steps: 32             # sequences are halved until the median one has at most this many steps
  stored_neighbours: true
  convolution: 3
  pooled: true
  dropout: 0.2
