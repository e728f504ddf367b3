# The paper's pairing at a small scale: it trains an EAGLE3 head, and falls back to it.
# docs/benchmarks.md says where the prompt files come from.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32

prompts:
  root: data
  test_share: 0.22
  validation_share: 0.1
  per_workload: {validation: 12, test: 20}
  workloads:
    editeval:
      path: editeval/edit_eval.jsonl
      format: "{instruction}\n\n```python\n{input}\n```"
    bfcl: {dataset: bfcl, path: bfcl/hub_layout.jsonl}
    mbpp: {dataset: mbpp, path: mbpp/test.jsonl}
    spider: {dataset: spider, path: spider/hub_layout.jsonl}
    cnn_dailymail: {dataset: cnn_dailymail, path: cnn_dailymail/question.jsonl}
    mt_bench: {dataset: mt_bench, path: mt_bench/question.jsonl}
    # More text for the head to learn from.
    alpaca: {dataset: alpaca, path: alpaca/question.jsonl}
    hotpotqa_questions: {path: hotpotqa/distractor.jsonl, column: question}
    musique_questions: {path: musique/musique_ans.jsonl, column: question}
    edit: {builtin: edit, limit: 200}
    tools: {builtin: tools}
    sql: {builtin: sql}
    chat: {builtin: chat}
  train_only: [alpaca, hotpotqa_questions, musique_questions, edit, tools, sql, chat]

traces:
  max_new_tokens: 192
  batch_tokens: 32768

cache:
  max_tokens: 5000000

drafter:
  train:
    epochs: 4
    steps_ahead: 2
    vocabulary: 5120

replay:
  folds: 4

train:
  learning_rate: 0.001
  epochs: 20

export:
  warm_cache: true

evaluate:
  prompts_per_workload: 4
