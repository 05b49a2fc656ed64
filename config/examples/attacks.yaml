# A backdoor against a median, on all three frameworks: `fltest diff config/examples/attacks.yaml`
name: attacks
dataset: fashion_mnist_mini
dataset_partitions: 6
model_name: MLP
num_clients: 6
num_rounds: 2
client_lr: 0.05
attacks:
  - name: backdoor
    params: {infection_rate: 0.8, patch_size: 5}
    target_clients: [0, 1]
defenses: [median]
metrics: [per_client]
runs: [reference, flwr, nvflare]
testing:
  differential: {metric: attack_success_rate, tolerance: 0.02}
