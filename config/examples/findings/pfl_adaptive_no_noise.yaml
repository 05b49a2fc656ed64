name: pfl_adaptive_no_noise
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 3
num_rounds: 2
strategy: {name: adaptive_clipping, params: {equal_weights: true}}
runs: [reference, pfl]
