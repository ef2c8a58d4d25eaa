# The space that benchmarks/peer.py gives to Trainer.hyperparameter_search.
base:
  train: {epochs: 5}
space:
  train.lr: {low: 2e-5, high: 3e-4, log: true}
  train.batch_size: [16, 32]
  train.weight_decay: {low: 0.0, high: 0.1}
search:
  confirm: false
  resources: {cpu: 1}
