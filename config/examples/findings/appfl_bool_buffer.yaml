name: appfl_bool_buffer
dataset: fashion_mnist_mini
model_name: subjects.py:flagged
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
runs: [reference, appfl]
