# @package _global_
data: {generated: {train: 800, val: 100, symbols: 10, longest: 5}, height: 24}
trainer: {max_epochs: 8}
