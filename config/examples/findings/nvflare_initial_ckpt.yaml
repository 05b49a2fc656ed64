# NVFlare's FedOpt steps a model that lacks the initial weights, which shows as a warning.
name: nvflare_initial_ckpt
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 1
strategy: fedavgm
runs: [reference, nvflare]
