# @package _global_
model: {lstm: {_target_: siamese_lstm.bugs.UnmaskedBiLSTM, _partial_: true}}
