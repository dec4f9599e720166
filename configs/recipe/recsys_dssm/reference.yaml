# @package _global_
loss:
  _target_: recsys_dssm.CosineLogitLoss
  negatives: 100.0  # the weight of a click's sampled negatives, all together
