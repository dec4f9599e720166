# @package _global_
data: {channels: 1, augment: 1.0, epoch_lines: 1024, rendered_lines: null}
model:
  _target_: ocr_crnn.ResidualCRNN
  _partial_: true
  width: 16     # the channels of the first convolution
  hidden: 96    # the width of each direction of the LSTM
  dropout: 0.1  # the share of features that training drops
optimizer: {lr: 0.003, weight_decay: 0.05}
task: {easing: 0.1, presence: false, flat_start: true, overtime_at: 24}
trainer: {max_epochs: 24}
