# The default run: a small real model on synthetic prompts, sized for two CPU cores.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32

prompts:
  seed: 0 # gives every workload some prompts in each split
  workloads:
    edit: {builtin: edit, limit: 100}
    tools: {builtin: tools, limit: 40}
    sql: {builtin: sql, limit: 60}
    chat: {builtin: chat, limit: 40}

traces:
  max_new_tokens: 128

cache:
  max_tokens: 5000000

drafter:
  model: null # Token Recycling
  train: null

replay:
  folds: 4

train:
  learning_rate: 0.001
  epochs: 20

export:
  warm_cache: true
  tuning_tokens: 2048

evaluate:
  prompts_per_workload: 3
