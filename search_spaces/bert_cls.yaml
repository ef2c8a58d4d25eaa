# A first search for English text, sized for a laptop. Give your own data with --data.
base:
  data: {path: samples/tickets}
  model: {name: sentence-transformers/all-MiniLM-L6-v2}
  train: {epochs: 4}
space:
  train.lr: {low: 2e-5, high: 3e-4, log: true}
  train.head_lr: {low: 3e-4, high: 1e-2, log: true}
  model.dropout: {low: 0.0, high: 0.3}
  model.pooling: [mean, attention, max, cls]
  data.max_len: [32, 64, 128]
  adversarial.method: [none, fgm]
  adversarial.epsilon: {low: 0.1, high: 2.0, log: true, when: {adversarial.method: [fgm, pgd]}}
search:
  trials: 12
