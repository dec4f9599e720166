# @package _global_
data: {generated: {nodes: 300, degree: 10}, group_size: 100}
trainer: {max_epochs: 2}
