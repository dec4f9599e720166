# @package _global_
# Added when all flags are on at size=source.
data: {batch_size: 2}
