# @package _global_
about: a sequence classifier whose LSTM cell clusters activations within a batch
tuned_gains: is more accurate, above all on small data sets
cures: [activations]  # the kinds of finding for which a report points to this case

task:
  _target_: cluster_lstm.SequenceClassifier
  label_smoothing: 0.0       # as in F.cross_entropy
  input_noise: 0.0           # in training, in standard deviations
data:
  _target_: cluster_lstm.Sequences
  layout: null               # a row is a step (long), a sequence (wide) or a value (melted); channels_first for arrays
  ignore: null               # a table's columns that are neither features nor steps, such as [subject,device]
  features_per_step: null    # how many values of a wide row make one step, where they stand in turn: 2 for x, y, x, y
  missing: null              # interpolate: fill the gaps within a sequence
  keep_earlier: true         # init_from needs all the earlier classes. false drops the others; null keeps them, untrained
  time_format: null          # a strptime pattern, for dates that can be read in two ways
  sanity_checks: true        # refuse data that reads without an error, but is unlikely to be meant
  skip_bad: false            # go on without the rows that cannot be read, after naming them
  prevent_leaks: true        # no sample that was trained on, or copy of one, counts in a score
  val_fraction: null         # unset: 10% of the sequences, and of a small set 30, up to a quarter
  batch_size: 64
  usual_length: null         # samples of more steps get smaller batches; worked out if unset
  min_epoch: 1               # a smaller training set is repeated, up to this many sequences an epoch
model:
  _target_: cluster_lstm.ClusterLSTM
  _partial_: true
  hidden: 128                # the width of the cell
  clustering: true           # false: a plain LSTM
  stored_neighbours: false   # evaluate against samples kept from training, and not against the batch
  convolution: 0             # the width of a convolution over time, ahead of the cell
  pooled: false              # classify from the mean and maximum over time too, and not only the last state
  dropout: 0.0               # ahead of the cell and of the classifier
  sums: {_target_: cluster_lstm.compiled_sums, _partial_: true}
optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.005, weight_decay: 0.05, foreach: false}
schedule: {warmup: 0.05, decay: 0.7}
trainer: {max_epochs: 25, gradient_clip_val: 1.0}
patience: null
refit: 0.4  # then train on train and validation together, for this share of the epochs
inherits: {always: [data.missing]}  # what init_from takes from the earlier run

bugs:  # in the order in which they apply; bug/cluster_lstm/ has the parts that each swaps in
  distance_cube:
    about: the full cube of squared differences is formed at every step
  val_with_grad:
    about: validation runs with gradients on
  identity_average:
    about: the average is over the sample's own position, so the cell is a plain LSTM

limits:
  data.ignore: list or null
  data.features_per_step: int [1, inf) or null
  data.time_format: str or null
  data.keep_earlier: bool or null
  data.layout: [null, long, wide, melted, ucr, ts, arff, steps_first, channels_first]
  data.missing: [null, interpolate]
  data.usual_length: int [1, inf) or null
  data.min_epoch: int [1, inf)
  task.label_smoothing: float [0, 1)
  task.time_warp: float [0, 1]
  data.generated.count: int [8, inf)
  data.generated.steps: int [1, inf)
  data.generated.features: int [1, inf)
  data.generated.classes: int [2, inf)
  model.hidden: int [1, inf)
  model.cell_steps: int [1, inf)
  model.convolution: [0, 1, 3, 5, 7, 9]
  model.dropout: float [0, 1)
