# Some sites send a tensor with a row too many.
name: nvflare_malformed_counted
dataset: fashion_mnist_mini
model_name: MLP
num_clients: 5
num_rounds: 2
failure_rate: 0.3
failure_kind: wrong_shape
engine: inprocess
runs: [reference, nvflare]
