# @package _global_
data: {generated: {count: 3000, steps: 28, features: 4, classes: 10, ragged: true}}
trainer: {max_epochs: 10}
