# Flower's clipping divides by zero when a client returns the model unchanged.
name: flower_clipping_zero_update
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 2
num_rounds: 1
strategy: fixed_clipping
attacks: [{name: sign_flip, params: {scale: 0}, target_clients: [0]}]
runs: [reference, flwr, flwr_legacy]
