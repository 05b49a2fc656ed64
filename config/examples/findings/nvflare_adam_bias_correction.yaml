# NVFlare's FedOpt with torch.optim.Adam applies a bias correction.
name: nvflare_adam_bias_correction
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 1
strategy: fedadam
runs: [reference, nvflare]
