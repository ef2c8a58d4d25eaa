# Score against inference cost. For the best model under a limit, add --set search.latency.limit_ms=5.
base:
  data: {path: samples/tickets}
  train: {lr: 1e-4, epochs: 4}
space:
  model.layers: [1, 2, 3, 4, 6]   # the first N pretrained layers
  data.max_len: [16, 32, 128]
  train.lr: {low: 5e-5, high: 4e-4, log: true}
search:
  trials: 16
  latency: true
  confirm: false
