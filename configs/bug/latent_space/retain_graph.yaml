# @package _global_
task: {_target_: latent_space.bugs.RetainingPredictor}
