name: fluke_scaffold_momentum
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
strategy: scaffold
trainer: framework
client_momentum: 0.9
client_batch_size: 8
runs: [reference, fluke]
