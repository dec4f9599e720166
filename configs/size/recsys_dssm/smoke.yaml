# @package _global_
data: {generated: {users: 400, items: 400, clicks: 5000}, batch_size: 128}
model: {width: 32}
trainer: {max_epochs: 3}
