# @package _global_
model: {average: {_target_: cluster_lstm.bugs.average_as_posted, _partial_: true}}
