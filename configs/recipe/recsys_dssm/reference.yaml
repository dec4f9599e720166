# @package _global_
# The case's own file is the reference recipe.
