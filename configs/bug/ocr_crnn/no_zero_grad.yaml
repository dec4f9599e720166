# @package _global_
callbacks: {no_zero_grad: {_target_: ocr_crnn.bugs.NeverZeroGradients}}
