# Flower's legacy FedAdam changed between 1.12 and 1.13. First: fltest install flwr==1.12.0 flwr==1.13.0
name: flower_history
dataset: fashion_mnist_mini
dataset_partitions: 6
model_name: MLP
num_clients: 3
num_rounds: 3
client_lr: 0.05
strategy: fedadam
runs:
  - framework: reference
  - {framework: flwr_legacy, name: flower-1.12, python: flwr==1.12.0}
  - {framework: flwr_legacy, name: flower-1.13, python: flwr==1.13.0}
