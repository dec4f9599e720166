# @package _global_
model: {_target_: recsys_dssm.bugs.RectifiedTowers}
loss: {_target_: recsys_dssm.bugs.ClampedCosineLoss, negatives: 100.0}
