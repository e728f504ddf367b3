target: {model: model, device: cpu}
prompts:
  workloads:
    words: {path: rows.jsonl}
traces: {batch_tokens: 1500, max_new_tokens: 32}
cache: {max_tokens: 100000}
drafter:
  train: {epochs: 1}
replay: {candidate_tokens: 240, drafter_tokens: 60, folds: 2}
train:
  epochs: 3
  hidden_size: 16
  wandb: disabled
  acceptance: {epochs: 2, hidden_size: 16}
export:
  costs: {token: 0.02, drafter: 0.05}
  sv: {drafter: model, companion: model}
  tuning_tokens: 200
  warm_cache: true
evaluate: {prompts_per_workload: 1}
