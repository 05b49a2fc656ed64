# Two of five sites are drawn.
name: nvflare_scaffold_control
dataset: fashion_mnist_mini
model_name: MLP
num_clients: 5
num_rounds: 2
strategy: scaffold
clients_per_round: 2
engine: inprocess
runs: [reference, nvflare]
