# @package _global_
data: {exact: true}
loss: {_target_: latent_space.bugs.DenseLoss, likelihood: {_target_: latent_space.Bernoulli}}
