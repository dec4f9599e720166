# @package _global_
# The same size and budget with the bugs fixed, run for real until its peak is known.
defaults:
  - override /size: source

trainer: {max_steps: 20, limit_val_batches: 30}
