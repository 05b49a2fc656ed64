# `fltest diff` finds the bug in a pairwise sample of 96 configs; `fltest shrink` then reduces it.
name: search
dataset: fashion_mnist_mini
dataset_partitions: 40
max_test_data_size: 256
engine: inprocess
model_name: [MLP, LeNet, LeNetBN]
data_distribution: [iid, dirichlet]
num_clients: [4, 6]
num_rounds: [2, 3]
optimizer: [SGD, Adam]
client_batch_size: [16, 64]
fuzz: {method: pairwise}
runs:
  - framework: reference
  - {framework: flwr, name: mine, implementation: "wrong_strategy.py:ParametersOnly"}
