cache:
  max_tokens: 100000
drafter:
  model: null
  train: null
evaluate:
  prompts_per_workload: 1
export:
  costs:
    token: 0.02
  tuning_tokens: 200
  warm_cache: true
prompts:
  workloads:
    words:
      path: rows.jsonl
replay:
  candidate_tokens: 240
  folds: 3
target:
  device: cpu
  model: model
traces:
  batch_tokens: 1500
  max_new_tokens: 32
train:
  acceptance:
    epochs: 2
    hidden_size: 16
  epochs: 3
  hidden_size: 16
  wandb: disabled
