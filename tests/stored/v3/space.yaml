base:
  data: {path: data}
  model: {name: ./encoder}
  train: {epochs: 3, batch_size: 16, precision: fp32, metric: macro_f1, smooth: true, threads: 1}
space:
  train.lr: {low: 1e-3, high: 3e-2, log: true}
  train.freeze: [0, 1]
  model.head: [kernel, linear]
search:
  trials: 5
  screen: true
  folds: 3
  start: [{model.head: kernel, train.lr: 0.01}]
