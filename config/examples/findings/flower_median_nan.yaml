# One client's NaN comes through Flower's median.
name: flower_median_nan
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:linear
num_clients: 3
num_rounds: 1
strategy: median
attacks: [{name: "subjects.py:OneNaN", target_clients: [1]}]
runs: [reference, flwr, flwr_legacy]
