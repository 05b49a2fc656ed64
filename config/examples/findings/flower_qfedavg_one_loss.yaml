# The clients' losses differ.
name: flower_qfedavg_one_loss
dataset: fashion_mnist_mini
model_name: MLP
num_clients: 5
num_rounds: 2
strategy: {name: qfedavg, params: {q: 1}}
data_distribution: pathological
engine: inprocess
runs: [reference, flwr_legacy]
