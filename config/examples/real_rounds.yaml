# A hundred clients, ten a round, of which one in five fails. Each evaluates every new model.
name: real_rounds
dataset: fashion_mnist_mini
data_distribution: dirichlet
model_name: MLP
num_clients: 100
clients_per_round: 10
failure_rate: 0.2
num_rounds: 20
client_lr: 0.05
metrics: [federated]
engine: inprocess
runs: [reference, flwr, flwr_legacy, nvflare]
