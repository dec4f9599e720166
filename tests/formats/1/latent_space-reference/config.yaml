format: 1
case: latent_space
recipe: reference
size: smoke
bug: []
plan: false
seed: 0
out: runs/latent_space-reference
resume: null
init_from: null
patience: null
refit: 0.5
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
  batch_size: null
  val_batch_size: 65536
  val_fraction: 0.05
  workers: 0
  seed: 0
  _target_: latent_space.Graph
  test_negatives: null
  group_size: 100
  exact: false
  walk: 0.0
  generated:
    nodes: 40
    degree: 6
schedule:
  _target_: oomkit.training.Schedule
  warmup: 0.05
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
  _target_: latent_space.LinkPredictor
  position_prior: 1.0
  bias_prior: 0.3
model:
  _target_: latent_space.LatentSpace
  _partial_: true
  dim: 2
  node_bias: false
loss:
  _target_: latent_space.GraphLoss
  likelihood:
    _target_: latent_space.CompiledBernoulli
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 1.5
  eps: 1.0e-12
data_fingerprint: 005973f9c241661f6818ca19ecba6ee06f0db8dea4cdbd072abe2cbb1a0e70d9
