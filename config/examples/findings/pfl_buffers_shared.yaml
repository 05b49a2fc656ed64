name: pfl_buffers_shared
dataset: fashion_mnist_mini
model_name: LeNetBN
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
runs: [reference, pfl]
