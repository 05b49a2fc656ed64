# Your own data, model, attack, defense, aggregator and backend. Paths are relative to this file.
name: own_code
dataset: my_data.npz
model_name: my_models.py:build
data_distribution: dirichlet
dirichlet_alpha: 2
dataset_partitions: 3
num_clients: 3
num_rounds: 3
client_lr: 0.1
engine: inprocess
attacks: [{name: "my_hooks.py:RandomLabels", params: {share: 0.3}, target_clients: [0]}]
defenses: ["my_hooks:HalfStep"]
runs:
  - reference
  - flwr
  - nvflare
  - {framework: nvflare, name: my aggregator, implementation: "my_aggregator.py:WeightedMean"}
  - {framework: "my_backend.py:run", name: my backend}
