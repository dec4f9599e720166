# @package _global_
model: {recurrent: {_target_: ocr_crnn.bugs.AcrossImages, _partial_: true}}
