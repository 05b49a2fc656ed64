# Flower's adaptive clipping moves the norm away from the target quantile.
name: flower_clipping_wrong_way
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 2
strategy: {name: adaptive_clipping, params: {clip_norm: 0.005}}
runs: [reference, flwr, flwr_legacy]
