# The file in configs/ that `make run` and `dvc repro` run.
config: demo

# For `dvc exp run -S train.learning_rate=0.003`. A null leaves the config's own value.
cache:
  max_depth: null
  factor: null
  min_probability: null
  max_tokens: null
text_model:
  width: null
  words: null
  epochs: null
  learning_rate: null
replay:
  folds: null
  candidate_tokens: null
train:
  hidden_layers: null
  hidden_size: null
  learning_rate: null
  batch_size: null
  epochs: null
  seed: null
  threshold: null
  acceptance:
    hidden_size: null
    learning_rate: null
    epochs: null
export:
  warm_cache: null
  tuning_tokens: null
evaluate:
  prompts_per_workload: null
