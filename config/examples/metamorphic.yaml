# `fltest metamorphic config/examples/metamorphic.yaml`
name: relations
dataset: fashion_mnist_mini
dataset_partitions: 12
model_name: MLP
num_clients: 4
num_rounds: 2
client_lr: 0.05
engine: inprocess
strategy: fedprox
attacks: [{name: sign_flip, params: {scale: 0}, target_clients: [0]}]
defenses: [{name: gradient_noise, params: {clip_norm: 5, sigma: 0.001}}]
runs: [flwr, nvflare]
testing:
  metamorphic:
    - {relation: clients_scale, values: [4, 8]}
    - {relation: rounds_monotonic, values: [1, 2, 3]}
    - {relation: attack_strength, parameter: attack.scale, values: [0, 2, 4]}
    - {relation: dp_noise, parameter: defense.sigma, values: [0.001, 0.1]}
    - {relation: has_effect, parameter: strategy.mu, values: [0, 0.1], frameworks: all}
