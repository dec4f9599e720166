# @package _global_
model:
  _target_: siamese_lstm.Siamese
  _partial_: true
  hidden: 300
  pooling: max
  margin: 2.0
  lstm: {_target_: siamese_lstm.kernels.WordwiseBiLSTM, _partial_: true}
