# @package _global_
about: a two-tower recommender over clicks
cures: [dense_optimizer_state, dense_input]

task:
  _target_: recsys_dssm.Recommender
  k: 20                    # of Recall@k and NDCG@k
  encode_batch_size: 4096  # users or items whose whole bags are encoded at once
data:
  _target_: recsys_dssm.Clicks
  item_keywords: null
  user_keywords: null
  non_clicks: true         # train on the log's rows with click 0, if it has any
  bag_dropout: 0.3
  max_bag: 32              # ids sampled for a bag in training
  batch_size: 512
  val_batch_size: 2048
  val_fraction: 0.05
model:
  _target_: recsys_dssm.TwoTowers
  _partial_: true
  width: 256
  dim: 32                  # null: no second layer
  bag: {_target_: recsys_dssm.SparseBag, _partial_: true}
loss:
  _target_: recsys_dssm.CosineLogitLoss
  negatives: 100.0         # the weight of a click's sampled negatives, all together
optimizer:
  _target_: oomkit.training.SplitOptimizer
  _partial_: true
  sparse: {_target_: torch.optim.SparseAdam, _partial_: true, lr: 0.001}
  dense: {_target_: torch.optim.Adam, _partial_: true, lr: 0.003, foreach: false}
schedule: {decay: 0.8}
trainer: {max_epochs: 10}

recipes:
  reference: {}
  tuned:
    data: {non_clicks: false, batch_size: 1024}
    model:
      width: null          # 1024, 512 or 256, by the size of the data
      dim: null
      bag: {_target_: recsys_dssm.FactoredBag, _partial_: true}
    loss: {_target_: recsys_dssm.InBatchSoftmaxLoss, temperature: 0.07}
    optimizer:
      sparse: {_target_: recsys_dssm.RowwiseAdagrad, _partial_: true, lr: 0.003}
      dense: {lr: 0.0003}
    trainer: {max_epochs: 6}
    refit: 0.5

sizes:
  smoke:
    data: {generated: {users: 400, items: 400, clicks: 5000}, batch_size: 128}
    model: {width: 32}
    trainer: {max_epochs: 3}
  demo:
    data: {generated: {users: 8000, items: 4000, clicks: 100000}}
    model: {width: 256}
    trainer: {max_epochs: 8}
  source:
    data: {generated: {users: 1300000, items: 127000, clicks: 6000000}}
    memory: {budget: 7.5GiB}
    trainer: {max_epochs: 1}
    refit: 0.0

bugs:
  dense_optimizer:
    about: the bags have dense gradients, so Adam keeps and steps through whole tables
    set:
      model: {bag: {_target_: recsys_dssm.bugs.DenseGradientBag, _partial_: true}}
  dense_input:
    about: multi-hot float64 rows go into a Linear layer, which forces a dense optimizer
    set:
      model: {bag: {_target_: recsys_dssm.bugs.MultiHotLinear, _partial_: true}}
      task: {encode_batch_size: 128}
  unstable_loss:
    about: the cosine is clamped to [1e-6, 1] and used as a probability, after a last ReLU
    set:
      model: {activation: {_target_: torch.nn.ReLU, _partial_: true}}
      loss: {_target_: recsys_dssm.bugs.ClampedCosineLoss, negatives: 100.0}
original:                  # added by size=source bug=original
  data: {batch_size: 256}

paths: {data.item_keywords: true, data.user_keywords: true}
limits:
  task.k: int [1, inf)
  task.encode_batch_size: int [1, inf)
  data.bag_dropout: float [0, 1)
  data.max_bag: int [1, inf)
  data.generated.users: int [2, inf)
  data.generated.items: int [2, inf)
  model.width: int [1, inf) or null
  model.dim: int [1, inf) or null
  loss.temperature: float (0, inf)
