# Flower's legacy FedAvg returns integer buffers as zero.
name: flower_counters_zeroed
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: LeNetBN
num_clients: 2
num_rounds: 1
runs: [reference, flwr_legacy]
