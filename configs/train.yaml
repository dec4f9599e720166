# What all cases share. Later entries of the defaults list overrule earlier ones, and the command line overrules all.
defaults:
  - _self_
  - case: recsys_dssm
  # These three belong to a case: once it is known, recipe=tuned stands for recipe/CASE/tuned.yaml.
  - optional recipe: reference
  - optional size: demo   # of the generated data, which is used when data.train is unset
  - optional bug: null    # a flag, a list [a,b], or original
  - earlier: null         # what init_from brings
  - optimizer: null       # replaces the case's own; where that has a sparse and a dense part, the dense one
  - logger: null
  - experiment: null
  - override /hydra/job_logging: none

case: ${hydra:runtime.choices.case}
recipe: ${hydra:runtime.choices.recipe}
size: ${hydra:runtime.choices.size}
bug: null           # the original's defects to bring back: a flag, a list [a,b], or original
plan: false         # predict the memory and stop
seed: 0             # of the split, the weights, the batches and the generated data
out: null           # the run's folder; runs/CASE-TIME if unset
resume: null        # a run's folder to go on with
init_from: null     # a run's folder to fine-tune from; it brings its case, recipe, model and way of reading
patience: 5         # stop after this many validations without a better score; null never stops
save_every: 600     # seconds between saves within an epoch; null saves only at its end
refit: 0.0          # then train on train and validation together, for this share of the epochs that it took
triton: false       # on CUDA, use the Triton kernels and not their twins in plain torch; a run without one warns

memory:
  budget: null      # such as 11GiB
  gpu: null         # the card to plan for, such as t4
  trace_all: false  # trace every step, not only the first ones

data:
  train: null       # one file or folder; generated data if unset
  val: null         # held out of data.train if unset
  test: null        # scored once, at the end
  columns: null     # names or 0-based positions
  encoding: null    # for text that is neither UTF-8 nor marked by a BOM
  header: null      # whether tables have one; worked out if unset
  batch_size: 256   # for each process
  val_batch_size: null  # data.batch_size if unset
  val_fraction: 0.1 # the share that is held out
  workers: 0        # processes that make batches
  seed: ${seed}     # of the data alone

schedule:
  _target_: oomkit.training.Schedule
  warmup: 0.0       # the share of the steps over which the learning rate rises
  decay: 0.0        # the share over which it falls to zero at the end

callbacks: {}       # Lightning callbacks, by name
logger: {}          # Lightning loggers, by name

trainer:            # Lightning's Trainer; add its other arguments with +trainer.NAME=VALUE
  max_epochs: 20                 # passes over the data; the schedule is spread over them
  max_steps: -1                  # or so many steps of the optimizer, if that is fewer; -1 sets no limit
  accelerator: auto              # cpu, gpu or mps; auto takes a card that torch can drive
  devices: 1                     # processes on each machine, or a list of cards
  num_nodes: 1                   # machines
  strategy: auto                 # how processes work together; auto is DDP for several
  precision: 32-true             # or bf16-mixed, or 16-mixed
  gradient_clip_val: null        # the largest gradient that is stepped with
  gradient_clip_algorithm: null  # whether that limits the norm, as when unset, or each value
  accumulate_grad_batches: 1     # batches whose gradients add up to one step
  check_val_every_n_epoch: 1     # epochs between validations
  limit_train_batches: null      # batches in an epoch, as a count or a share
  limit_val_batches: null        # the same for a validation
  max_time: null                 # when to stop, as in 00:01:30:00 for an hour and a half
  log_every_n_steps: 50          # steps between two entries of a logger
  enable_progress_bar: true      # whether a terminal shows one
  logger: false                  # a logger as a `_target_`, beside those of the group

hydra:              # `out` names the folder, so Hydra makes none of its own
  run: {dir: .}
  sweep: {dir: .}
  output_subdir: null

help: |
  Settings are key=value. The main ones (--cfg prints all):
    case=NAME  recipe=reference|tuned  size=smoke|demo|source  seed=0
    data.train=PATH  data.val=PATH  data.test=PATH  data.columns=[a,b]  data.encoding=NAME  data.batch_size=N
    bug=FLAG|[a,b]|original  memory.budget=11GiB  memory.gpu=t4  plan=true
    +experiment=NAME  optimizer=sgd|adam|adamw|adafactor  logger=csv|tensorboard  +key=value adds a setting, and ~key removes one
    out=DIR  resume=DIR  init_from=DIR  trainer.max_epochs=N  trainer.max_steps=N  trainer.devices=N

# What init_from changes: every learning rate is multiplied by `rate`, and the settings under `set` apply.
fine_tuning: {rate: 0.3, set: {}}
# The keys that it takes from the earlier run, beside the model's and those that describe a file.
inherits: {always: [], with_recipe: []}

# Keys whose values are paths, taken exactly as typed.
paths: {out: true, resume: true, init_from: true, data.train: true, data.val: true, data.test: true}

# What values may be. Any other key takes the type of its default, and a number is finite and not negative.
limits:
  seed: int [0, 4294967295]
  patience: int [1, inf) or null
  save_every: float [0, inf) or null
  refit: float [0, 10]
  memory.budget: any
  memory.gpu: str or null
  data.columns: list or null
  data.encoding: str or null
  data.header: bool or null
  data.batch_size: int [1, inf)
  data.val_batch_size: int [1, inf) or null
  data.val_fraction: float (0, 1) or null
  optimizer.lr: float (0, inf)
  optimizer.sparse.lr: float (0, inf)
  optimizer.dense.lr: float (0, inf)
  schedule.warmup: float [0, 1]
  schedule.decay: float [0, 1]
  trainer.max_epochs: int [1, inf)
  trainer.max_steps: int [-1, inf)
  trainer.devices: any
  trainer.num_nodes: int [1, inf)
  trainer.strategy: any
  trainer.precision: [32, "32", 32-true, bf16, bf16-mixed, 16, 16-mixed]
  trainer.gradient_clip_val: float [0, inf) or null
  trainer.gradient_clip_algorithm: [null, norm, value]
  trainer.accumulate_grad_batches: int [1, inf)
  trainer.check_val_every_n_epoch: int [1, inf)
  trainer.logger: any
