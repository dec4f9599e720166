format: 1
case: ocr_crnn
recipe: tuned
size: smoke
bug: []
plan: false
seed: 0
out: runs/ocr_crnn-tuned
resume: null
init_from: null
patience: null
refit: 0.0
memory:
  budget: null
  trace_all: false
data:
  train: null
  val: null
  test: null
  columns: null
  encoding: null
  header: null
  batch_size: 8
  val_batch_size: null
  val_fraction: 0.05
  workers: 0
  seed: 0
  _target_: ocr_crnn.TextLines
  labels: null
  height: 24
  channels: 1
  augment: 1.0
  skip_bad: false
  generated:
    width: null
    train: 16
    val: 4
    symbols: 4
    longest: 3
schedule:
  _target_: oomkit.training.Schedule
  warmup: 0.03
  decay: 0.6
callbacks: {}
trainer:
  max_epochs: 2
  max_steps: -1
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  gradient_clip_val: 5.0
  gradient_clip_algorithm: null
  accumulate_grad_batches: 1
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
  max_time: null
  log_every_n_steps: 50
  enable_progress_bar: true
  logger: false
task:
  _target_: ocr_crnn.LineReader
  easing: 0.1
  blank_penalty: 3.0
  presence: false
model:
  _target_: ocr_crnn.ResidualCRNN
  _partial_: true
  width: 2
  hidden: 4
  dropout: 0.1
loss:
  _target_: ocr_crnn.CTCLoss
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.003
  weight_decay: 0.05
  foreach: false
data_fingerprint: bbcfc03bec0232442ddc9ec2f4f62e0fbcb317c112d90c8e0b19601626fa891c
