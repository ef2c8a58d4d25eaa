# Which part of a long document to read, and how much of it. It needs --data.
base:
  data: {max_len: 128, max_chunks: 4}
  train: {lr: 1e-4, epochs: 2, batch_size: 16}
space:
  data.truncation: [head, tail, head_tail, chunks]
  data.max_len: [128, 256, 512]
  model.chunk_pooling: {choices: [mean, max, attention], when: {data.truncation: [chunks]}}
  model.pooling: [mean, attention]
  train.lr: {low: 2e-5, high: 2e-4, log: true}
search:
  trials: 12
