# Flower's Message API Bulyan picks its clients in one pass.
name: flower_bulyan_one_pass
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
dataset_partitions: 60
num_clients: 7
num_rounds: 1
client_lr: 0.05
strategy: bulyan
runs: [reference, flwr]
