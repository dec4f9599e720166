# @package _global_
data: {generated: {nodes: 25059, degree: 10}}
memory: {budget: 11GiB}
