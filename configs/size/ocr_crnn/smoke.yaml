# @package _global_
data: {generated: {train: 48, val: 24, symbols: 4, longest: 3}, height: 24}
trainer: {max_epochs: 2}
