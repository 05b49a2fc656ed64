# One NaN switches off Flower's clipping of that update.
name: flower_clipping_nan
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:linear
num_clients: 2
num_rounds: 1
strategy: {name: fixed_clipping, params: {clip_norm: 0.001}}
attacks: [{name: "subjects.py:OneNaN", target_clients: [1]}]
runs: [reference, flwr, flwr_legacy]
