# @package _global_
data: {generated: {pairs: 3000, words: 20000, dim: 50, longest: 30}}
model: {hidden: 64}
