# @package _global_
defaults: [_no_loss, _self_]

task: {shortlist: 200}
data: {non_clicks: false, order: true, batch_size: 512}
model:
  width: null          # 128 to 1024, by the size of the data
  dim: null
  bag:
    _target_: recsys_dssm.FactoredBag
    _partial_: true
    half: null         # whether rows are bfloat16; unset, those of a large table are
loss:
  _target_: recsys_dssm.InBatchSoftmaxLoss
  temperature: 0.07    # what the cosines are divided by, ahead of the softmax
optimizer:
  sparse: {_target_: recsys_dssm.FactoredAdagrad, _partial_: true, lr: 0.006}
  dense: {lr: 0.0003}
trainer: {max_epochs: 3}
refit: 0.5
