# Flower's server optimizers step BatchNorm's statistics; the variance turns negative.
name: flower_momentum_on_buffers
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: LeNetBN
dataset_partitions: 40
num_clients: 2
num_rounds: 3
strategy: fedavgm
runs: [reference, flwr, flwr_legacy]
