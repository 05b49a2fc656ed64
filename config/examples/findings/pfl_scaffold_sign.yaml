name: pfl_scaffold_sign
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
strategy: scaffold
trainer: framework
runs: [reference, pfl]
