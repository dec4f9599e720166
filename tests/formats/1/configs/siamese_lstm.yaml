# @package _global_
about: sentence similarity with a shared LSTM
cures: [wide_layer, frozen_table]

task:
  _target_: siamese_lstm.Similarity
  subword_buckets: 65536  # of the learned vectors, used without data.vectors and by recipe=tuned
  subword_dim: 128
data:
  _target_: siamese_lstm.SentencePairs
  vectors: null           # fastText .vec or .bin, word2vec binary or GloVe text
  higher_is_alike: true   # false for the original's convention, in which 1 means dissimilar
  max_tokens: 300         # longer texts are cut
  subwords: false         # learn subword vectors even beside pretrained ones
  batch_size: 32
model:
  _target_: siamese_lstm.Siamese
  _partial_: true
  hidden: 300
  pooling: max
  margin: 2.0
  lstm: {_target_: siamese_lstm.kernels.WordwiseBiLSTM, _partial_: true}
optimizer:
  _target_: oomkit.training.SplitOptimizer
  _partial_: true
  sparse: {_target_: torch.optim.SparseAdam, _partial_: true, lr: 0.001}
  dense: {_target_: oomkit.training.optim.FusedAdam, _partial_: true, lr: 0.0005, foreach: null}
schedule: {warmup: 0.03, decay: 0.8}
trainer: {max_epochs: 6, gradient_clip_val: 5.0}
patience: 4

recipes:
  reference: {}
  tuned:
    data: {subwords: true}
    model: {_target_: siamese_lstm.AlignedSiamese, _partial_: true, hidden: 128, dropout: 0.15}
    optimizer: {sparse: {lr: 0.003}, dense: {lr: 0.003}}
    trainer: {max_epochs: 8}

sizes:
  smoke:
    task: {subword_buckets: 2048, subword_dim: 16}
    data: {generated: {pairs: 250, words: 1000, dim: 16, longest: 16}}
    model: {hidden: 16}
    trainer: {max_epochs: 2}
  demo:
    data: {generated: {pairs: 3000, words: 20000, dim: 50, longest: 30}}
    model: {hidden: 64}
  source:
    data: {generated: {pairs: 2000, words: 1500000, dim: 300, longest: 300}, batch_size: 8}
    memory: {budget: 6GiB}
    trainer: {max_epochs: 1}

bugs:
  flatten_head:
    about: texts are padded to 300 tokens and flattened into the first Linear layer
    set:
      model: {pool: {_target_: siamese_lstm.bugs.Flatten, _partial_: true}}
      optimizer: {dense: {foreach: false}}
  resident_vectors:
    about: the whole table of vectors is on the device and in the checkpoint
    set:
      task: {pretrained: {_target_: siamese_lstm.bugs.ResidentTable, _partial_: true}}
  unmasked_padding:
    about: the LSTM reads the padding, so a sentence's vector depends on how much there is
    set:
      model: {lstm: {_target_: siamese_lstm.bugs.UnmaskedBiLSTM, _partial_: true}}
original:
  data: {batch_size: 2}

paths: {data.vectors: true}
limits:
  task.subword_buckets: int [1, inf)
  task.subword_dim: int [1, inf)
  data.max_tokens: int [1, inf)
  data.generated.pairs: int [4, inf)
  data.generated.words: int [32, inf)
  data.generated.dim: int [1, inf)
  data.generated.longest: int [3, inf)
  model.hidden: int [1, inf)
  model.pooling: [mean, max, attention]
  model.margin: float (0, inf)
  model.dropout: float [0, 1)
