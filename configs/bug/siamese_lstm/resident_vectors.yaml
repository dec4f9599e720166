# @package _global_
task: {_target_: siamese_lstm.bugs.ResidentSimilarity}
data: {_target_: siamese_lstm.bugs.ResidentPairs}
