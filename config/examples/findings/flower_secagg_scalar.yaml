# BatchNorm's counter is a 0-d tensor.
name: flower_secagg_scalar
dataset: fashion_mnist_mini
num_clients: 5
num_rounds: 2
strategy: secure_aggregation
model_name: LeNetBN
engine: inprocess
runs: [reference, flwr, flwr_legacy]
