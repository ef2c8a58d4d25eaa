# Node classification. Base is Graph-BERT with the authors' setting for Cora. Give your own graph with --data.
base:
  task: graph
  data: {path: samples/graph, neighbours: 7, wl_rounds: 1}
  model: {hidden_size: 32, feed_forward_size: 32, layers: 2, heads: 2, dropout: 0.5, attention_dropout: 0.3, residual: graph_raw}
  train: {lr: 0.01, weight_decay: 5e-4, optimizer: adam, schedule: constant, epochs: 150, smooth: true}
space:
  model.encoder: [bert, average]
  model.reach: [4, 16, 64, 128]
  model.smoothing: [0.0, 0.5, 0.8]
  train.self_training: [0.0, 0.5, 1.0]
  train.keep_class_shares: [false, true]
  model.feature_dropout: {low: 0.0, high: 0.85}
  model.dropout: {low: 0.3, high: 0.8}
  train.lr: {low: 3e-3, high: 2e-2, log: true}
  train.weight_decay: {low: 1e-3, high: 5e-2, log: true}
  train.epochs: [150, 400]
  data.neighbours: [1, 3, 7, 20]
  data.wl_rounds: [0, 1]
  model.layers: [1, 2]
  model.residual: [none, raw, graph_raw]
  adversarial.method: [none, fgm]
  adversarial.epsilon: {low: 0.5, high: 10.0, log: true, when: {adversarial.method: [fgm, pgd]}}
search:
  trials: 16
  pruner: none     # the best-regularised models pull ahead late
  start:           # averages suit linked nodes that share a class, and BERT layers any graph
    - {<<: &average {model.encoder: average, model.reach: 64, model.feature_dropout: 0.6, train.weight_decay: 0.01,
                     train.epochs: 400, train.self_training: 1.0}, train.keep_class_shares: true}
    - {<<: *average, model.reach: 128, train.self_training: 0.5}
    - {<<: &bert {data.wl_rounds: 0, model.layers: 1, train.weight_decay: 0.02, model.feature_dropout: 0.3}, data.neighbours: 3}
    - {<<: *bert, data.neighbours: 1, model.residual: raw, train.self_training: 0.5}
    - {<<: *average, model.smoothing: 0.5, train.self_training: 0.5}
    - {<<: *average, model.reach: 16, model.feature_dropout: 0.5}
    - {<<: *average, model.smoothing: 0.5, model.feature_dropout: 0.3, train.weight_decay: 0.002, train.self_training: 0.5,
       train.keep_class_shares: true}
