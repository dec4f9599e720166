format: 1
case: recsys_dssm
recipe: reference
size: smoke
bug: []
plan: false
seed: 0
out: runs/recsys_dssm-reference
resume: null
init_from: null
patience: 5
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
  batch_size: 128
  val_batch_size: 2048
  val_fraction: 0.05
  workers: 0
  seed: 0
  _target_: recsys_dssm.Clicks
  item_keywords: null
  user_keywords: null
  non_clicks: true
  bag_dropout: 0.3
  max_bag: 32
  generated:
    users: 40
    items: 40
    clicks: 400
schedule:
  _target_: oomkit.training.Schedule
  warmup: 0.0
  decay: 0.8
callbacks: {}
trainer:
  max_epochs: 2
  max_steps: -1
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  gradient_clip_val: null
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
  _target_: recsys_dssm.Recommender
  k: 20
  encode_batch_size: 4096
model:
  _target_: recsys_dssm.TwoTowers
  _partial_: true
  width: 4
  dim: 2
  bag:
    _target_: recsys_dssm.SparseBag
    _partial_: true
loss:
  _target_: recsys_dssm.CosineLogitLoss
  negatives: 100.0
optimizer:
  _target_: oomkit.training.SplitOptimizer
  _partial_: true
  sparse:
    _target_: torch.optim.SparseAdam
    _partial_: true
    lr: 0.001
  dense:
    _target_: torch.optim.Adam
    _partial_: true
    lr: 0.003
    foreach: false
data_fingerprint: 7b412084f5b4ad2055231cd5126f74f3471e25ea0d3dd98f055a7c1ea88b03ab
