# @package _global_
task: {backward: {_target_: latent_space.bugs.RetainGraph}}
