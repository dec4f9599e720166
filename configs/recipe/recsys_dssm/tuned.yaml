# @package _global_
defaults: [_no_loss, _self_]

task: {shortlist: 200}
data: {non_clicks: false, batch_size: 1024}
model:
  width: null          # 1024, 512 or 256, by the size of the data
  dim: null
  bag: {_target_: recsys_dssm.FactoredBag, _partial_: true}
loss: {_target_: recsys_dssm.InBatchSoftmaxLoss, temperature: 0.07}
optimizer:
  sparse: {_target_: recsys_dssm.RowwiseAdagrad, _partial_: true, lr: 0.003}
  dense: {lr: 0.0003}
trainer: {max_epochs: 6}
refit: 0.5
