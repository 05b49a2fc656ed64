# BatchNorm has an integer counter.
name: nvflare_quantizer_types
dataset: fashion_mnist_mini
num_clients: 5
num_rounds: 2
strategy: quantization
model_name: LeNetBN
engine: inprocess
runs: [reference, nvflare]
