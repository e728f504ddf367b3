# The default run: a small real model on synthetic prompts, sized for two CPU cores.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32

prompts:
  workloads:
    edit: {builtin: edit, limit: 140}
    tools: {builtin: tools, limit: 60}
    sql: {builtin: sql, limit: 60}
    chat: {builtin: chat, limit: 60}

traces:
  max_new_tokens: 128

cache:
  max_tokens: 500000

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

evaluate:
  prompts_per_workload: 4
