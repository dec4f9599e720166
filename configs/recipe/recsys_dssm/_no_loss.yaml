# @package _global_
# Hydra merges. Listed first, this lets a recipe replace the loss without inheriting its arguments.
loss: null
