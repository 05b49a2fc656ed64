# NVFlare's clients cannot send the difference of a bool buffer.
name: nvflare_bool_buffer
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:flagged
num_clients: 2
num_rounds: 1
strategy: fedavgm
runs: [reference, nvflare]
