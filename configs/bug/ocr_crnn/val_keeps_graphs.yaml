# @package _global_
callbacks: {val_keeps_graphs: {_target_: ocr_crnn.bugs.KeepValidationGraphs}}
model: {pool: {_target_: torch.nn.MaxPool2d, kernel_size: 2}}  # so that a graph weighs what the original's does
