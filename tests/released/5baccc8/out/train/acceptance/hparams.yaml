hidden_size: 16
learning_rate: 0.005
epochs: 2
