# Data, model, training and evaluation of your own.
name: own_task
task: my_task.py:Forecast
num_clients: 3
num_rounds: 3
client_lr: 0.3
strategy: [fedavg, fedprox]
engine: inprocess
runs: [reference, flwr, nvflare]
testing:
  differential: {metric: mse, tolerance: 0.001}
