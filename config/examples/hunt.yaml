# The classic strategies on every backend. It fails: docs/findings.md says where, and why.
name: hunt
dataset: fashion_mnist_mini
dataset_partitions: 60
max_test_data_size: 256
engine: inprocess
data_distribution: [iid, dirichlet]
model_name: [MLP, LeNetBN]
num_clients: 7
num_rounds: 3
client_lr: 0.05
strategy:
  - fedavg
  - fedprox
  - fedavgm
  - fedadagrad
  - fedadam
  - fedyogi
  - median
  - trimmed_mean
  - krum
  - multi_krum
  - bulyan
  - {name: fixed_clipping, params: {clip_norm: 0.05}}
  - {name: fixed_clipping, params: {clip_norm: 0.05, noise_multiplier: 0.1}}
  - {name: adaptive_clipping, params: {clip_norm: 0.05}}
  - {name: adaptive_clipping, params: {clip_norm: 0.05, noise_multiplier: 0.1, count_stddev: 0.5}}
runs: [reference, flwr, flwr_legacy, nvflare]
