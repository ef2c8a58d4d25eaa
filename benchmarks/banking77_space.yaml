# Narrow, since on one CPU core each training on all of banking77 takes minutes.
base:
  data: {max_len: 64}
  train: {lr: 1e-4, epochs: 5}
space:
  train.lr: {low: 1e-4, high: 3e-4, log: true}
  train.head_lr: {low: 3e-4, high: 3e-3, log: true}
  model.dropout: {low: 0.0, high: 0.3}
search:
  trials: 4
  confirm: false
