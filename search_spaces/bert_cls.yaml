# The search to begin with, for text in any language, on any hardware. Give your own data with --data.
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
  model.encoder_dropout: [null, 0.0]
  data.max_len: [64, 128, 256]
  data.label_names: [false, true]
  adversarial.method: [none, fgm, pgd]
  adversarial.epsilon: {low: 0.1, high: 2.0, log: true, when: {adversarial.method: [fgm, pgd]}}
search:
  trials: auto
  pruner: median
  start:                         # each on the best encoders that there is time for
    # Few rows: the head does most of the work.
    - {<<: &kernel {model.head: kernel, model.pool_layers: top, model.pooling: mean, train.contrastive: 0.5},
       when: &few {max_rows: 1499}, train.lr: 1e-4, train.freeze: 0.5, train.epochs: 1, train.batch_size: 32}
    - {<<: *kernel, when: *few, train.lr: 1e-4, train.freeze: 0.5, train.epochs: 2, train.batch_size: 16}
    - {<<: *kernel, when: *few, train.lr: 1e-4, train.freeze: 0.25, train.epochs: 4, train.batch_size: 16}
    - {<<: *kernel, when: *few, train.lr: 2e-4, train.freeze: 0.75, train.epochs: 2, train.batch_size: 32}
    # A large encoder diverges at the rates that suit the others.
    - {when: {min_width: 1024}, model.head: linear, model.pool_layers: [-1], train.lr: 3e-5, train.freeze: 0.25}
    # Thousands of rows of classes. A narrow encoder takes a higher rate, and a wide one as many layers as time allows.
    - {<<: &classes {model.head: kernel, model.pool_layers: top, model.pooling: mean, model.encoder_dropout: 0.0},
       when: {<<: &thousands {min_rows: 1500, max_rows: 20000, min_labels: 2}, max_width: 512},
       train.lr: 2.5e-4, train.freeze: 0.25}
    - {<<: *classes, when: &wide {<<: *thousands, min_width: 513}, train.lr: 7e-5, train.freeze: 0.25}
    - {<<: *classes, when: *wide, train.lr: 1e-4, train.freeze: 0.5, train.epochs: 3}
    - {<<: *classes, when: *wide, train.lr: 2e-4, train.freeze: 0.75, train.epochs: 6}
    # Regression, and more rows than a kernel head is worth. Only large batches keep a GPU busy.
    - {<<: &linear {model.head: linear, model.pool_layers: [-1], train.freeze: 0, train.epochs: 3},
       when: {min_rows: 20001, min_gpus: 1, max_width: 1023}, train.lr: 1e-4, train.batch_size: 128}
    - {<<: *linear, when: {min_rows: 20001, max_width: 512}, train.lr: 2e-4, train.batch_size: 64,
       model.encoder_dropout: 0.0}
    - {<<: *linear, when: {min_rows: 1500, max_rows: 20000, max_labels: 0, max_width: 512}, train.lr: 1e-4}
    - {<<: *linear, when: {min_rows: 1500, min_width: 513}, train.lr: 5e-5}
    - {<<: *linear, when: {min_rows: 1500, min_width: 513}, train.lr: 1e-4, train.freeze: 0.5}
