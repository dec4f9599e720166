# @package _global_
task: {pretrained: {_target_: siamese_lstm.bugs.ResidentTable, _partial_: true}}
