# @package _global_
data: {generated: {users: 8000, items: 4000, clicks: 100000}}
model: {width: 256}
trainer: {max_epochs: 8}
