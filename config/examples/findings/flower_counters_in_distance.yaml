# Flower's Krum counts BatchNorm's integer counters in its distances.
name: flower_counters_in_distance
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: LeNetBN
data_distribution: dirichlet
num_clients: 7
num_rounds: 1
client_batch_size: 8
partition_seed: 3
strategy: krum
attacks: [{name: gaussian, params: {sigma: 0.005}, target_clients: [0]}]
runs: [reference, flwr, flwr_legacy]
