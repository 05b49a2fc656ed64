# A typical first experiment. `fltest pitfalls config/examples/pitfalls.yaml` says what it cannot show.
name: naive
dataset: fashion_mnist_mini
model_name: MLP
num_rounds: 1
attacks: [label_flip]
defenses: [{name: gradient_noise, params: {sigma: 0}}]
runs: [reference, flwr]
