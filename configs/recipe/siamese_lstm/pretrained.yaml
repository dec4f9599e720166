# @package _global_
defaults: [_no_model, _self_]

task: {calibrate: true}
data:
  encoder: ${model.encoder}  # whose tokenizer reads the texts
model:
  _target_: siamese_lstm.PretrainedEncoder
  _partial_: true
  encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2  # a name on the Hugging Face Hub, or a folder
  query_prompt: null     # what goes before each query, such as 'query: ' for e5; the encoder's own if unset
  document_prompt: null  # the same for each document, such as 'passage: '
optimizer: {dense: {lr: 0.00007}}
schedule: {warmup: 0.1, decay: 0.9}
trainer: {max_epochs: 3, gradient_clip_val: 1.0}
