# @package _global_
model: {sums: {_target_: cluster_lstm.bugs.sums_from_cube, _partial_: true}}
