# Unconfirmed: the probe only pretends that there is a GPU. Only the simulator runs the recipe.
name: nvflare_cuda_checkpoint
dataset: fashion_mnist_mini
model_name: MLP
data_distribution: dirichlet
num_clients: 1
num_rounds: 2
strategy: fedavgm
cuda_probe: true
runs: [reference, nvflare]
