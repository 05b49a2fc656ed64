# FedAvg on unequal shards, on every framework. First: fltest install appfl pfl fluke
name: six_ways
dataset: fashion_mnist_mini
data_distribution: dirichlet
dataset_partitions: 10
model_name: MLP
num_clients: 4
num_rounds: 3
client_lr: 0.05
engine: inprocess
runs: [reference, flwr, nvflare, appfl, pfl, fluke]
