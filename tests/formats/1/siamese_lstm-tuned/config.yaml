format: 1
case: siamese_lstm
recipe: tuned
size: smoke
bug: []
plan: false
seed: 0
out: runs/siamese_lstm-tuned
resume: null
init_from: null
patience: 4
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
  batch_size: 32
  val_batch_size: null
  val_fraction: 0.1
  workers: 0
  seed: 0
  _target_: siamese_lstm.SentencePairs
  vectors: null
  higher_is_alike: true
  max_tokens: 300
  subwords: true
  generated:
    pairs: 40
    words: 64
    dim: 4
    longest: 16
schedule:
  _target_: oomkit.training.Schedule
  warmup: 0.03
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
  _target_: siamese_lstm.Similarity
  subword_buckets: 32
  subword_dim: 4
model:
  _target_: siamese_lstm.AlignedSiamese
  _partial_: true
  hidden: 2
  dropout: 0.15
optimizer:
  _target_: oomkit.training.SplitOptimizer
  _partial_: true
  sparse:
    _target_: torch.optim.SparseAdam
    _partial_: true
    lr: 0.003
  dense:
    _target_: torch.optim.Adam
    _partial_: true
    lr: 0.003
    foreach: false
data_fingerprint: 936ffc993fa900cd5d812051b645b7a49bd86a86318b6e542d3470da5920c516
