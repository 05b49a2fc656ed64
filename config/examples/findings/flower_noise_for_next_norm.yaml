# Flower's adaptive clipping sizes the noise for the next round's norm.
name: flower_noise_for_next_norm
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: MLP
num_clients: 5
num_rounds: 1
strategy: {name: adaptive_clipping, params: {clip_norm: 0.005, noise_multiplier: 0.1, count_stddev: 0.2}}
runs: [reference, flwr, flwr_legacy]
