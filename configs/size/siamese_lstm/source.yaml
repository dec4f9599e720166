# @package _global_
data: {generated: {pairs: 2000, words: 1500000, dim: 300, longest: 300}, batch_size: 8, usual_length: 300}
memory: {budget: 6GiB}
trainer: {max_epochs: 1}
