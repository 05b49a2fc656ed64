# Every reply has a row too many.
name: flower_malformed_alone
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
failure_rate: 1
failure_kind: wrong_shape
engine: inprocess
runs: [reference, flwr, flwr_legacy]
