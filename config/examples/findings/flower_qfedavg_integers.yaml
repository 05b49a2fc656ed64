# BatchNorm has an integer counter.
name: flower_qfedavg_integers
dataset: fashion_mnist_mini
num_clients: 5
num_rounds: 2
strategy: qfedavg
model_name: LeNetBN
engine: inprocess
runs: [reference, flwr]
