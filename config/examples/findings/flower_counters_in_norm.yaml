# Flower's clipping counts BatchNorm's integer counters in the norm.
name: flower_counters_in_norm
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: LeNetBN
num_clients: 2
num_rounds: 1
strategy: fixed_clipping
runs: [reference, flwr, flwr_legacy]
