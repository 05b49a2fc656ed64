# Flower's FedAvg returns integer buffers as floats, which shows as a warning.
name: flower_counters_as_floats
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: LeNetBN
num_clients: 2
num_rounds: 1
strategy: fedavg
runs: [reference, flwr]
