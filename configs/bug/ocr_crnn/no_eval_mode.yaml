# @package _global_
callbacks: {no_eval_mode: {_target_: ocr_crnn.bugs.StayInTrainMode}}
