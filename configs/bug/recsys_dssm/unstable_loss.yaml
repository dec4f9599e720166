# @package _global_
model: {activation: {_target_: torch.nn.ReLU, _partial_: true}}
loss: {_target_: recsys_dssm.bugs.ClampedCosineLoss, negatives: 100.0}
