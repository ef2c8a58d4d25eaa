# The search to begin with, for text in any language, sized for a laptop. Give your own data with --data.
base:                            # the untuned default, which the winner has to beat
  data: {path: samples/tickets}
  train: {epochs: 4, smooth: true}
space:
  model.name: screen             # the encoders that do best while frozen
  train.lr: {low: 3e-5, high: 3e-4, log: true}
  train.freeze: [0, 0.25, 0.5, 0.75]
  train.epochs: [1, 2, 3, 4, 6, 10]
  train.batch_size: [16, 32]
  train.contrastive: [0.0, 0.5]
  train.head_lr: {low: 3e-4, high: 1e-2, log: true}
  model.head: [kernel, linear]
  model.pooling: [mean, max, cls]
  model.pool_layers: {choices: [top, [-1]], when: {model.pooling: [mean, max]}}
  model.dropout: {low: 0.0, high: 0.3}
  data.max_len: [64, 128, 256]
  data.label_names: [false, true]
  adversarial.method: [none, fgm, pgd]
  adversarial.epsilon: {low: 0.1, high: 2.0, log: true, when: {adversarial.method: [fgm, pgd]}}
search:
  trials: auto
  pruner: median
  start:                         # each on the best encoder that there is time for
    - {<<: &usual {model.head: kernel, model.pool_layers: top, model.pooling: mean, train.contrastive: 0.5, train.lr: 1e-4},
       train.freeze: 0.5, train.epochs: 1, train.batch_size: 32}
    - {<<: *usual, train.freeze: 0.5, train.epochs: 2, train.batch_size: 16}
    - {<<: *usual, train.freeze: 0.25, train.epochs: 4, train.batch_size: 16}
    - {<<: *usual, train.freeze: 0.75, train.epochs: 2, train.batch_size: 32, train.lr: 2e-4}
