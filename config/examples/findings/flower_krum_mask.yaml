# A constant -inf buffer makes every distance NaN, so Flower's Krum takes the first reply.
name: flower_krum_mask
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:masked
num_clients: 7
num_rounds: 1
strategy: krum
runs: [reference, flwr, flwr_legacy]
