# @package _global_
data: {walk: 0.7}
model: {node_bias: true}
optimizer: {lr: 0.5}
