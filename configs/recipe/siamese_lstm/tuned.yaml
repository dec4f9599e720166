# @package _global_
defaults: [_no_model, _self_]

task: {calibrate: true}
data: {subwords: true}
model:
  _target_: siamese_lstm.AlignedSiamese
  _partial_: true
  hidden: 128
  dropout: 0.15  # the share of features that training drops
optimizer: {sparse: {lr: 0.003}, dense: {lr: 0.003}}
trainer: {max_epochs: 8}
