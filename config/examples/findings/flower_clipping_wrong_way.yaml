# Flower's adaptive clipping moves the norm away from the target quantile.
name: flower_clipping_wrong_way
dataset: fashion_mnist_mini
dataset_partitions: 10
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 3
client_lr: 0.05
strategy: {name: adaptive_clipping, params: {clip_norm: 0.5}}
runs: [reference, flwr, flwr_legacy]
