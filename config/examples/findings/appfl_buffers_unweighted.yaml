name: appfl_buffers_unweighted
dataset: fashion_mnist_mini
model_name: LeNetBN
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
runs: [reference, appfl]
