# @package _global_
about: reading lines of text in images, with a CRNN and CTC
cures: [graph_growth, grad_in_eval]

task:
  _target_: ocr_crnn.LineReader
  easing: 0.3         # the share of training in which these two help it off CTC's early plateau:
  blank_penalty: 0.0  # taken off the blank's log-probability at first
  presence: true      # first learn which symbols a line holds, and bring CTC in gradually
data:
  _target_: ocr_crnn.TextLines
  labels: null        # a table of image and text, for a folder or a list of images
  height: 32          # images are scaled to this, keeping their proportions
  channels: 3
  augment: 0.0        # the strength of the random distortions
  skip_bad: false     # go on without the images that cannot be used, after naming them
  batch_size: 8
  val_fraction: 0.05
  generated: {width: null}  # unset: as wide as the text
model: {_target_: ocr_crnn.CRNN, _partial_: true}
loss: {_target_: ocr_crnn.CTCLoss}
optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.001, weight_decay: 0.01, foreach: false}
schedule: {warmup: 0.03, decay: 0.6}
trainer: {max_epochs: 30, gradient_clip_val: 5.0}
patience: null

recipes:
  reference: {}
  tuned:
    data: {channels: 1, augment: 1.0}
    model: {_target_: ocr_crnn.ResidualCRNN, _partial_: true, width: 16, hidden: 96, dropout: 0.1}
    optimizer: {lr: 0.003, weight_decay: 0.05}
    task: {easing: 0.1, blank_penalty: 3.0, presence: false}
    trainer: {max_epochs: 24}

sizes:
  smoke:
    data: {generated: {train: 48, val: 24, symbols: 4, longest: 3}, height: 24}
    trainer: {max_epochs: 2}
  demo:
    data: {generated: {train: 800, val: 100, symbols: 10, longest: 5}, height: 24}
    trainer: {max_epochs: 8}
  source:
    data: {generated: {train: 1600, val: 6400, symbols: 74, longest: 7, width: 200}, height: 50, batch_size: 32}
    memory: {budget: 4GiB}
    trainer: {max_epochs: 1}

bugs:
  val_keeps_graphs:
    about: validation runs with gradients on and sums the loss tensors
    set:
      callbacks: {val_keeps_graphs: {_target_: ocr_crnn.bugs.KeepValidationGraphs}}
      model: {pool: {_target_: torch.nn.MaxPool2d, kernel_size: 2}}  # so that a graph weighs what the original's does
  no_eval_mode:
    about: dropout stays on in validation
    set:
      callbacks: {no_eval_mode: {_target_: ocr_crnn.bugs.StayInTrainMode}}
  no_zero_grad:
    about: gradients pile up across steps
    set:
      callbacks: {no_zero_grad: {_target_: ocr_crnn.bugs.NeverZeroGradients}}
  gru_over_batch:
    about: the GRU runs across the images of a batch, and never along the text
    set:
      model: {recurrent: {_target_: ocr_crnn.bugs.AcrossImages, _partial_: true}}
  padded_targets:
    about: every label counts as long as the longest of its batch
    set:
      loss: {_target_: ocr_crnn.bugs.PaddedTargetLoss}

paths: {data.labels: true}
limits:
  task.easing: float [0, 1]
  data.height: int [16, 256]
  data.channels: [1, 3]
  data.augment: float [0, 3]
  data.generated.train: int [1, inf)
  data.generated.val: int [1, inf)
  data.generated.symbols: int [1, 74]
  data.generated.longest: int [1, inf)
  data.generated.width: int [60, inf) or null
  model.width: int [1, inf)
  model.hidden: int [1, inf)
  model.dropout: float [0, 1)
