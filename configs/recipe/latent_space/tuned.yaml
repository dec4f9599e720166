# @package _global_
task: {rerank: true}
data: {walk: 0.7}
model: {node_bias: true}
optimizer: {lr: 0.5}
