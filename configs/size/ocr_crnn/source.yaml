# @package _global_
data: {generated: {train: 1600, val: 6400, symbols: 74, longest: 7, width: 200}, height: 50, batch_size: 32}
memory: {budget: 4GiB}
trainer: {max_epochs: 1}
