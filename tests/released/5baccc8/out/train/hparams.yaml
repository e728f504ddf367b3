features: all
hidden_layers: 2
hidden_size: 16
learning_rate: 0.001
batch_size: null
epochs: 3
seed: 42
threshold: 6.0
wandb: disabled
trainer: {}
acceptance:
  hidden_size: 16
  learning_rate: 0.005
  epochs: 2
