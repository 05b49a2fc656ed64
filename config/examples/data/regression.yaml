# Whole numbers may be amounts or classes, so the task is stated.
name: regression
task: regression
dataset: patients.csv
label_column: days
feature_columns: [age, marker, smoker]
data_distribution: quantity
dataset_partitions: 4
num_clients: 4
num_rounds: 5
client_lr: 0.05
metrics: my_task.py:worst_error
engine: inprocess
runs: [reference, flwr, nvflare]
