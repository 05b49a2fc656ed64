name: fluke_integer_buffers
dataset: fashion_mnist_mini
model_name: subjects.py:flagged
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
runs: [reference, fluke]
