# Flower's Message API Krum loses small distances to float32 cancellation.
name: flower_krum_cancellation
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 7
num_rounds: 3
client_lr: 0.0001
strategy: krum
runs: [reference, flwr]
