base:
  data: {path: data}
  model: {name: ./encoder}
  train: {epochs: 3, batch_size: 16, precision: fp32}
space:
  train.lr: {low: 1e-4, high: 3e-2, log: true}
  model.pooling: [mean, cls, attention]
  adversarial.method: [none, fgm]
  adversarial.epsilon: {low: 0.1, high: 1.0, when: {adversarial.method: [fgm]}}
search:
  trials: 5
  confirm: {top: 1, seeds: 2}
