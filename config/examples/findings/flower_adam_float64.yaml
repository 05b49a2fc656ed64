# Flower's FedAdam returns a float32 model as float64, which shows as a warning.
name: flower_adam_float64
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 1
strategy: fedadam
runs: [reference, flwr, flwr_legacy]
