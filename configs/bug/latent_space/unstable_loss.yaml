# @package _global_
loss: {likelihood: {_target_: latent_space.bugs.LogOfSigmoid}}
