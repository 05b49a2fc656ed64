# With this seed both sites reply in round 1, and both fail in round 2.
name: nvflare_buffers_reset
dataset: fashion_mnist_mini
model_name: LeNetBN
num_clients: 2
num_rounds: 2
seed: 15
failure_rate: 0.5
strategy: fedavgm
engine: inprocess
runs: [reference, nvflare]
