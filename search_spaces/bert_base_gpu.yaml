# BERT-base on GPUs, two trials to a card. Give your own data with --data.
base:
  data: {path: samples/tickets, max_len: 128}
  model: {name: google-bert/bert-base-uncased}
  train: {lr: 3e-5, epochs: 4, evals_per_epoch: 2, patience: 4}
space:
  train.lr: {low: 1e-5, high: 1e-4, log: true}
  train.head_lr: {low: 1e-4, high: 1e-2, log: true}
  train.layer_decay: {low: 0.75, high: 1.0}
  train.batch_size: [16, 32]
  model.dropout: {low: 0.0, high: 0.3}
  model.pooling: [cls, pooler, mean, max, attention]
  model.pool_layers: [[-1], [-2], [-4, -3, -2, -1]]
  data.max_len: [64, 128, 256]
  adversarial.method: [none, fgm, pgd]
  adversarial.epsilon: {low: 0.1, high: 2.0, log: true, when: {adversarial.method: [fgm, pgd]}}
  adversarial.alpha: {low: 0.05, high: 1.0, log: true, when: {adversarial.method: [pgd]}}
search:
  trials: 40
  resources: {gpu: 0.5}
