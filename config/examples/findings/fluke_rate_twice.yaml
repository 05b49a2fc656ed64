name: fluke_rate_twice
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
strategy: fedadam
runs: [reference, fluke]
