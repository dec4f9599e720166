# @package _global_
# Both recipes of case=NAME over three seeds, ending in a table of score, memory and time.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      recipe: reference,tuned
      seed: range(3)
