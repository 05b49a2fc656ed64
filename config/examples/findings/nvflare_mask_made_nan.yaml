# NVFlare's FedOpt turns a constant -inf buffer into NaN.
name: nvflare_mask_made_nan
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:masked
num_clients: 2
num_rounds: 1
strategy: fedavgm
runs: [reference, nvflare]
