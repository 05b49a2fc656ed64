# NVFlare's SVTPrivacy never returns from an update that is all NaN, so its cell times out.
name: nvflare_svt_hangs
dataset: fashion_mnist_mini
max_test_data_size: 256
engine: inprocess
model_name: subjects.py:linear
num_clients: 2
num_rounds: 1
strategy: svt_privacy
attacks: [{name: "subjects.py:AllNaN", target_clients: [1]}]
timeout: 20
runs: [reference, nvflare]
