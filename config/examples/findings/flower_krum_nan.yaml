# Flower's legacy Krum chooses the client that sends a NaN.
name: flower_krum_nan
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:linear
num_clients: 4
num_rounds: 1
strategy: krum
attacks: [{name: "subjects.py:OneNaN", target_clients: [1]}]
runs: [reference, flwr_legacy]
