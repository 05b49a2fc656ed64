name: fluke_counter_maximum
dataset: fashion_mnist_mini
model_name: LeNetBN
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
client_batch_size: 4
runs: [reference, fluke]
