# Graph-BERT node classification. Base is the authors' setting for Cora. Give your own graph with --data.
base:
  task: graph
  data: {path: samples/graph, neighbours: 7, wl_rounds: 1}
  model: {hidden_size: 32, feed_forward_size: 32, layers: 2, heads: 2, dropout: 0.5, attention_dropout: 0.3, residual: graph_raw}
  train: {lr: 0.01, weight_decay: 5e-4, optimizer: adam, schedule: constant, epochs: 150}
space:
  train.lr: {low: 3e-3, high: 3e-2, log: true}
  train.weight_decay: {low: 1e-3, high: 1e-1, log: true}
  data.neighbours: [10, 20, 40]
  data.wl_rounds: [0, 1]
  model.layers: [1, 2]
  model.hidden_size: [32, 64]
  model.dropout: {low: 0.2, high: 0.8}
  model.residual: [none, raw, graph_raw]
  adversarial.method: [none, fgm]
  adversarial.epsilon: {low: 0.5, high: 10.0, log: true, when: {adversarial.method: [fgm, pgd]}}
search:
  trials: 20
  pruner: median   # the best-regularised models pull ahead late
