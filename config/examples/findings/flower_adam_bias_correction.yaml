# Flower's FedAdam applies a bias correction, with exponent round + 1.
name: flower_adam_bias_correction
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 1
strategy: fedadam
runs: [reference, flwr, flwr_legacy]
