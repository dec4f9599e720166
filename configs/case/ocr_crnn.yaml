# @package _global_
about: reading lines of text in images, with a CRNN and CTC
tuned_gains: makes fewer errors, in less time
cures: [graph_growth, grad_in_eval]  # the kinds of finding for which a report points to this case

# The classes here do not take the keys that `extras` lists below. One that is on brings in a subclass from tuned/.
task:
  _target_: ocr_crnn.LineReader
  easing: 0.3         # the share of training in which blank_penalty, presence and flat_start help CTC get going
  blank_penalty: 0.0  # taken off the blank's log-probability at first
  presence: true      # first learn which symbols a line holds, and bring CTC in gradually
  flat_start: false   # first learn each label spread evenly over its line's ink, so that no symbol settles in a margin
  overtime_at: 30     # a run of just this many epochs goes on as long again if it still misreads over 15% of the characters
data:
  _target_: ocr_crnn.TextLines
  labels: null        # a table of image and text, for a folder or a list of images
  height: 32          # images are scaled to this, keeping their proportions
  channels: 3         # 3 for colour, 1 for grey
  augment: 0.0        # the strength of the random distortions
  bidi: true          # labels are in logical order; false if right-to-left ones are already in that of the pixels
  epoch_lines: 0      # a smaller set is repeated within an epoch, up to this many lines
  rendered_lines: 0   # lines to render before the real ones, and some beside them; null: only for a small set
  fonts: null         # a font or a folder of them to draw with; unset, those that are installed
  render_text: null   # a file of more text to draw, beside the labels' words
  layout: null        # how labels are spelled: counter_first, counter_last, spaced or piped
  sanity_checks: true # refuse data that reads without an error, but is unlikely to be meant
  skip_bad: false     # go on without the images that cannot be used, after naming them
  prevent_leaks: true # no sample that was trained on, or copy of one, counts in a score
  val_fraction: null  # unset: 5% of the lines, and of a small set 10, up to a quarter
  batch_size: 8
  usual_length: null  # samples of more pixels of width get smaller batches; worked out if unset
  generated:
    width: null       # unset: as wide as the text
model: {_target_: ocr_crnn.CRNN, _partial_: true}
loss: {_target_: ocr_crnn.CTCLoss}
optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.001, weight_decay: 0.01, foreach: false}
schedule: {warmup: 0.03, decay: 0.6}
trainer: {max_epochs: 30, gradient_clip_val: 5.0}
patience: null
inherits: {always: [data.bidi], with_recipe: [data.height, data.channels]}  # what init_from takes from the earlier run
fine_tuning:  # short epochs and a slow rise, so that validation sees a few lines' gain before they are learnt by heart
  rate: 0.2
  set: {task.easing: 0.0, data.epoch_lines: 96, trainer.max_epochs: 16, schedule.warmup: 0.5, schedule.decay: 0.5}

bugs:  # in the order in which they apply; bug/ocr_crnn/ has the parts that each swaps in
  val_keeps_graphs:
    about: validation runs with gradients on and sums the loss tensors
  no_eval_mode:
    about: dropout stays on in validation
  no_zero_grad:
    about: gradients pile up across steps
  gru_over_batch:
    about: the GRU runs across the images of a batch, and never along the text
  padded_targets:
    about: every label counts as long as the longest of its batch

extras:  # settings that tuned/ implements: one that is on brings in these classes
  task.flat_start: {task: ocr_crnn.FlatStartReader}
  data.epoch_lines: {data: ocr_crnn.FewTextLines}
  data.rendered_lines: {data: ocr_crnn.FewTextLines}
  data.fonts: {data: ocr_crnn.FewTextLines}
  data.render_text: {data: ocr_crnn.FewTextLines}

paths: {data.labels: true, data.fonts: true, data.render_text: true}
limits:
  task.overtime_at: int [1, inf) or null
  data.rendered_lines: int [0, inf) or null
  data.layout: [null, counter_first, counter_last, spaced, piped]
  data.usual_length: int [1, inf) or null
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
