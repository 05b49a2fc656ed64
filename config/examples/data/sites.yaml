# A table in which each site is one client.
name: sites
dataset: patients.csv
label_column: relapse
partition_column: site
feature_columns: [age, marker, smoker]
data_distribution: natural
num_rounds: 5
client_lr: 0.1
engine: inprocess
runs: [reference, flwr, nvflare]
