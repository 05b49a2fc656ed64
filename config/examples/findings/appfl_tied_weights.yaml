name: appfl_tied_weights
dataset: fashion_mnist_mini
model_name: subjects.py:tied
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
runs: [reference, appfl]
