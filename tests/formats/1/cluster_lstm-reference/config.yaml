format: 1
case: cluster_lstm
recipe: reference
size: smoke
bug: []
plan: false
seed: 0
out: runs/cluster_lstm-reference
resume: null
init_from: null
patience: null
refit: 0.4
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
  batch_size: 24
  val_batch_size: null
  val_fraction: 0.1
  workers: 0
  seed: 0
  _target_: cluster_lstm.Sequences
  min_epoch: 1
  generated:
    count: 40
    steps: 8
    features: 3
    classes: 3
    ragged: true
schedule:
  _target_: oomkit.training.Schedule
  warmup: 0.05
  decay: 0.7
callbacks: {}
trainer:
  max_epochs: 2
  max_steps: -1
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  gradient_clip_val: 1.0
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
  _target_: cluster_lstm.SequenceClassifier
  label_smoothing: 0.0
  input_noise: 0.0
model:
  _target_: cluster_lstm.ClusterLSTM
  _partial_: true
  hidden: 2
  clustering: true
  stored_neighbours: false
  convolution: 0
  pooled: false
  dropout: 0.0
  sums:
    _target_: cluster_lstm.compiled_sums
    _partial_: true
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.005
  weight_decay: 0.05
  foreach: false
data_fingerprint: f1b75947b0377870bc0478c71b23ce4f42e166b1606e3dc38e0504082078d64b
