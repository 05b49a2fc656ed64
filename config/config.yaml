# A knob written as a list is expanded, and each combination runs on every entry of `runs`.
name: fltest_run
dataset: fashion_mnist_mini # ships with FLTest, so nothing is downloaded
data_distribution: [iid, dirichlet]
dataset_partitions: 6
model_name: MLP
num_clients: 3
num_rounds: 2
client_lr: 0.05

runs:
  - framework: reference
  - framework: flwr
  - framework: nvflare

testing:
  differential: {metric: accuracy, tolerance: 0.02}
  determinism: {metric: accuracy, tolerance: 0.0001}
