# Flower's Multi-Krum weights the chosen clients by the counts that they claim.
name: flower_multi_krum_weighted
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
data_distribution: dirichlet
num_clients: 4
num_rounds: 1
strategy: multi_krum
runs: [reference, flwr, flwr_legacy]
