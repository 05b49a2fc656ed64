# Needs the extra `hub`, and downloads DistilBERT (270 MB). Only the adapters and the new head train and travel.
name: lora
dataset: reviews.csv
input_column: text
label_column: verdict
model_name: hf:distilbert/distilbert-base-uncased
max_tokens: 16
lora: {rank: 8}
dataset_partitions: 2
num_clients: 2
num_rounds: 3
optimizer: Adam
client_lr: 0.001
client_batch_size: 8
engine: inprocess
runs: [reference, flwr, nvflare]
