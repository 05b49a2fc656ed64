# The Fashion-MNIST set-up of NIID-Bench (Li et al. 2022). It needs a GPU, and downloads the data.
# Flower's baseline reports a best accuracy of 89.23 ± 0.45 on IID shards, and 88.09 ± 0.29 at Dirichlet 0.5.
# Ours is `best_accuracy` in reports/niid_bench.summary.csv. Our LeNet pools by averaging, and theirs by the maximum.
name: niid_bench
dataset: fashion_mnist
image_size: native
max_test_data_size: 10000
data_distribution: [iid, dirichlet]
dirichlet_alpha: 0.5
dataset_partitions: 10
num_clients: 10
model_name: LeNet
num_rounds: 50
client_epochs: 10
client_batch_size: 64
client_lr: 0.01
client_momentum: 0.9
client_weight_decay: 1e-5
seed: [1, 2, 3]
device: cuda
cuda_graphs: true
