# @package _global_
# Hydra merges. Listed first, this lets a recipe replace the model without inheriting its arguments.
model: null
