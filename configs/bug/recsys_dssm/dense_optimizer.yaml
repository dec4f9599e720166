# @package _global_
model: {bag: {_target_: recsys_dssm.bugs.DenseGradientBag, _partial_: true}}
