# @package _global_
data: {generated: {users: 1300000, items: 127000, clicks: 6000000}}
memory: {budget: 7.5GiB}
trainer: {max_epochs: 1}
refit: 0.0
