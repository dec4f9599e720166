# @package _global_
loss: {_target_: ocr_crnn.bugs.PaddedTargetLoss}
