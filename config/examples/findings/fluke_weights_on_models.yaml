# Small batches make the clients' steps differ.
name: fluke_weights_on_models
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
strategy: fednova
client_batch_size: 8
runs: [reference, fluke]
