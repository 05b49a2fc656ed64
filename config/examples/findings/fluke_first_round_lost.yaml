name: fluke_first_round_lost
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 3
strategy: fedavgm
runs: [reference, fluke]
