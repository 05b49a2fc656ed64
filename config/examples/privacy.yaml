# What a server can learn from one client, with and without noise: `fltest run config/examples/privacy.yaml`
name: privacy
dataset: fashion_mnist_mini
dataset_partitions: 6000 # one image a client, so that its update is one gradient
model_name: MLP
num_clients: 2
num_rounds: 1
attacks:
  - {name: dlg, params: {source: shared_update}}
runs:
  - {framework: reference, name: plain}
  - {framework: reference, name: noised, defenses: [{name: gradient_noise, params: {sigma: 0.01}}]}
