# @package _global_
about: the stars of a review, from its words

task: {_target_: review_stars.Stars}
data: {_target_: review_stars.Reviews, batch_size: 16, val_fraction: null}
model: {_target_: review_stars.WordScores, _partial_: true, buckets: 4096}
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.05}

limits:
  model.buckets: int [1, inf)
