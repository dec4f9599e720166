# @package _global_
callbacks: {val_with_grad: {_target_: cluster_lstm.bugs.ValidateWithGradients}}
