# @package _global_
about: sentence similarity with a shared LSTM
tuned_gains: agrees far better with the labels
cures: [wide_layer, frozen_table]  # the kinds of finding for which a report points to this case

task:
  _target_: siamese_lstm.Similarity
  subword_buckets: 65536  # of the learned vectors, used without data.vectors and by recipe=tuned
  subword_dim: 128        # their width
  calibrate: false        # map the model's similarities to the labels' grades, by curves fitted on validation data
data:
  _target_: siamese_lstm.SentencePairs
  vectors: null           # fastText .vec or .bin, word2vec binary or GloVe text
  higher_is_alike: true   # false for the original's convention, in which 1 means dissimilar
  max_tokens: 300         # longer texts are cut
  subwords: false         # learn subword vectors even beside pretrained ones
  label_scores: null      # how alike each label is, such as {entailment:1,neutral:0.5,contradiction:0}; {} as they are
  sanity_checks: true     # refuse data that reads without an error, but is unlikely to be meant
  skip_bad: false         # go on without the rows that cannot be read, after naming them
  prevent_leaks: true     # no sample that was trained on, or copy of one, counts in a score
  val_fraction: null      # unset: 10% of the pairs, and of a small set 30, up to a quarter
  batch_size: 32
  micro_batch_size: null  # encode so many pairs at a time, with the whole batch's gradient
  usual_length: null      # samples of more tokens get smaller batches; worked out if unset
model:
  _target_: siamese_lstm.Siamese
  _partial_: true
  hidden: 300             # the width of each direction of the LSTM
  pooling: max            # max, mean or attention
  margin: 2.0             # the distance from which two unlike texts are left alone
  lstm: {_target_: siamese_lstm.MaskedBiLSTM, _partial_: true}
optimizer:
  _target_: oomkit.training.SplitOptimizer
  _partial_: true
  sparse: {_target_: torch.optim.SparseAdam, _partial_: true, lr: 0.001}
  dense: {_target_: torch.optim.Adam, _partial_: true, lr: 0.0005, fused: true, foreach: null}
schedule: {warmup: 0.03, decay: 0.8}
trainer: {max_epochs: 6, gradient_clip_val: 5.0}
patience: 4
inherits:  # what init_from takes from the earlier run
  always: [data.higher_is_alike, data.max_tokens]
  with_recipe: [data.subwords, task.subword_buckets, task.subword_dim, task.calibrate]

bugs:  # in the order in which they apply; bug/siamese_lstm/ has the parts that each swaps in
  flatten_head:
    about: texts are padded to 300 tokens and flattened into the first Linear layer
  resident_vectors:
    about: the whole table of vectors is on the device and in the checkpoint
  unmasked_padding:
    about: the LSTM reads the padding, so a sentence's vector depends on how much there is

extras:  # settings that tuned/ implements: one that is on brings in these classes
  data.encoder: {data: siamese_lstm.PretrainedPairs, task: siamese_lstm.PretrainedSimilarity}

paths: {data.vectors: true, model.encoder: false}  # false: it may also be a name
limits:
  data.label_scores: dict or null
  data.micro_batch_size: int [1, inf) or null
  data.usual_length: int [1, inf) or null
  task.subword_buckets: int [1, inf)
  task.subword_dim: int [1, inf)
  data.max_tokens: int [1, inf)
  data.generated.pairs: int [4, inf)
  data.generated.words: int [32, inf)
  data.generated.dim: int [1, inf)
  data.generated.longest: int [3, inf)
  model.query_prompt: str or null
  model.document_prompt: str or null
  model.hidden: int [1, inf)
  model.pooling: [mean, max, attention]
  model.margin: float (0, inf)
  model.dropout: float [0, 1)
