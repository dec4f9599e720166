# @package _global_
about: a two-tower recommender over clicks
tuned_gains: ranks far better, in less memory
cures: [dense_optimizer_state, dense_input]  # the kinds of finding for which a report points to this case

# The classes here do not take the keys that `extras` lists below. One that is on brings in a subclass from tuned/.
task:
  _target_: recsys_dssm.Recommender
  k: 20                    # of Recall@k and NDCG@k
  encode_batch_size: 4096  # users or items whose whole bags are encoded at once
  shortlist: 0             # how many of the towers' best items are scored again with their neighbours
data:
  _target_: recsys_dssm.Clicks
  item_keywords: null      # a table of items and their keywords
  user_keywords: null      # the same for users
  non_clicks: true         # train on the log's rows with click 0, if it has any
  bag_dropout: 0.3         # the share of a bag's ids that training leaves out
  max_bag: 32              # ids sampled for a bag in training
  keyword_columns: null    # the id's and the keywords' column in those tables
  keyword_separator: null  # between the keywords of one cell
  layout: null             # adjacency: each line is a user, then their items
  min_rating: null         # a lower rating is seen, but no click; needed if the log's ratings differ
  events: null             # the kinds of event that are clicks, or [] for all; other rows are dropped
  weights: null            # the column that says how much a click counts, such as a number of plays
  times: true              # read the log's times, if it has a column of them
  split: null              # time validates on the latest clicks, and random on any; unset: time, if there are times
  order: false             # with times: predict each click from those before it, of which the older fade
  fade: null               # a click from n visits ago weighs (n + 1) ** -fade; unset: chosen on validation data
  repeats: false           # what a user has had may be recommended again, and counts in the scores
  keep_earlier: true       # init_from trains on the earlier run's clicks too
  time_format: null        # a strptime pattern, for dates that can be read in two ways
  sanity_checks: true      # refuse data that reads without an error, but is unlikely to be meant
  skip_bad: false          # go on without the rows that cannot be read, after naming them
  prevent_leaks: true      # no sample that was trained on, or copy of one, counts in a score
  val_fraction: null       # unset: 5% of the clicks, with times the latest, and more of a small log
  batch_size: 512
  val_batch_size: 2048     # users that are scored at once
model:
  _target_: recsys_dssm.TwoTowers
  _partial_: true
  width: 256               # of the tables; null suits it to the data
  dim: 32                  # null: no second layer
  bag: {_target_: recsys_dssm.SparseBag, _partial_: true}
  sharded: false           # with recipe=tuned: each process holds only its share of the tables' rows
loss:
  _target_: recsys_dssm.CosineLogitLoss
  negatives: 100.0  # the weight of a click's sampled negatives, all together
optimizer:
  _target_: oomkit.training.SplitOptimizer
  _partial_: true
  sparse: {_target_: torch.optim.SparseAdam, _partial_: true, lr: 0.001}
  dense: {_target_: torch.optim.Adam, _partial_: true, lr: 0.003, foreach: false}
schedule: {decay: 0.8}
trainer: {max_epochs: 10}
# What init_from takes from the earlier run.
inherits: {always: [data.weights, data.times, data.split, data.repeats, task.k], with_recipe: [task.shortlist, data.order]}
fine_tuning: {rate: 1.0}  # it trains on the earlier data too, so there is nothing to forget

bugs:  # in the order in which they apply; bug/recsys_dssm/ has the parts that each swaps in
  dense_optimizer:
    about: the bags have dense gradients, so Adam keeps and steps through whole tables
  dense_input:
    about: multi-hot float64 rows go into a Linear layer, which forces a dense optimizer
  unstable_loss:
    about: the cosine is clamped to [1e-6, 1] and used as a probability, after a last ReLU

extras:  # settings that tuned/ implements: one that is on brings in these classes
  task.shortlist: {task: recsys_dssm.TunedRecommender}
  model.sharded: {task: recsys_dssm.TunedRecommender, model: recsys_dssm.ShardedTowers}

paths: {data.item_keywords: true, data.user_keywords: true}
limits:
  data.time_format: str or null
  data.keyword_columns: list or null
  data.keyword_separator: str or null
  data.layout: [null, table, adjacency]
  data.min_rating: float or null
  data.weights: any
  model.bag.half: bool or null
  data.events: list or null
  data.split: [null, random, time]
  data.fade: float [0, 3] or null
  task.k: int [1, inf)
  task.encode_batch_size: int [1, inf)
  task.shortlist: int [0, inf)
  data.bag_dropout: float [0, 1)
  data.max_bag: int [1, inf)
  data.generated.users: int [2, inf)
  data.generated.items: int [2, inf)
  model.width: int [1, inf) or null
  model.dim: int [1, inf) or null
  loss.temperature: float (0, inf)
