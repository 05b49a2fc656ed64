name: fluke_mask_made_nan
dataset: fashion_mnist_mini
model_name: subjects.py:masked
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
runs: [reference, fluke]
