# Every site fails.
name: nvflare_model_lost
dataset: fashion_mnist_mini
model_name: MLP
num_clients: 5
num_rounds: 2
failure_rate: 1
engine: inprocess
runs: [reference, nvflare]
