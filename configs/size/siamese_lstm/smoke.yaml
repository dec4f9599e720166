# @package _global_
task: {subword_buckets: 2048, subword_dim: 16}
data: {generated: {pairs: 250, words: 1000, dim: 16, longest: 16}}
model: {hidden: 16}
trainer: {max_epochs: 2}
