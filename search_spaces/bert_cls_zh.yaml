# Chinese text on four layers of bert-base-chinese, which a CPU can train. It needs --data.
# For all twelve layers on a GPU, add --set model.layers=12.
base:
  model: {name: google-bert/bert-base-chinese, layers: [0, 1, 2, 3]}
  train: {lr: 1e-4, epochs: 2, evals_per_epoch: 2}
space:
  model.layers: [[0, 1, 2, 3], [0, 2, 4, 6], [5, 7, 9, 11]]
  train.lr: {low: 2e-5, high: 2e-4, log: true}
  train.head_lr: {low: 3e-4, high: 1e-2, log: true}
  model.dropout: {low: 0.0, high: 0.3}
  model.pooling: [mean, attention, max, cls]
  data.max_len: [32, 64, 128]
  adversarial.method: [none, fgm]
  adversarial.epsilon: {low: 0.1, high: 2.0, log: true, when: {adversarial.method: [fgm, pgd]}}
search:
  trials: 12
