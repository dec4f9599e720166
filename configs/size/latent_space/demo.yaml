# @package _global_
data: {generated: {nodes: 8000, degree: 10}}
