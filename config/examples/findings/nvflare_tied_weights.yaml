# NVFlare's FedOpt steps a tied tensor under its first name only.
name: nvflare_tied_weights
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:tied
num_clients: 2
num_rounds: 1
strategy: fedadagrad
runs: [reference, nvflare]
