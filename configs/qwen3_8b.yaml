# The paper's Qwen3-8B setting (its Tables 5, 6, 7 and 10). It takes many GPU-hours: start with
# --dry-run, and see docs/paper.md for a first run of under an hour.
target:
  model: Qwen/Qwen3-8B
  dtype: float16

prompts:
  seed: 42
  max_tokens: 8192 # with the new tokens, the paper's sequence length of 16384
  template_options:
    enable_thinking: true # the template's default; the paper does not say
  # The paper times 20 prompts per dataset, and does not say how many it trains on.
  per_workload: {train: 100, validation: 10, test: 20}
  test_share: 0.3 # so that the smallest datasets have 20 too
  validation_share: 0.1
  workloads:
    delegate52: {dataset: delegate52}
    fineedit: {dataset: fineedit}
    repobench: {dataset: repobench}
    swe_bench: {dataset: swe_bench}
    magicoder: {dataset: magicoder}
    mbpp: {dataset: mbpp}
    bfcl: {dataset: bfcl}
    spider: {dataset: spider}
    hotpotqa: {dataset: hotpotqa}
    musique: {dataset: musique}
    2wikimultihopqa: {dataset: 2wikimultihopqa}
    infinitebench: {dataset: infinitebench}
    cnn_dailymail: {dataset: cnn_dailymail}
    govreport: {dataset: govreport}
    alpaca: {dataset: alpaca}
    mt_bench: {dataset: mt_bench}

traces:
  max_new_tokens: 8192
  batch_tokens: 262144

cache:
  max_depth: 64
  max_draft_tokens: 64
  factor: 1.0
  offset: 0.0
  min_probability: 0.1
  max_tokens: 5000000

drafter:
  model: Tengyunw/qwen3_8b_eagle3
  draft_tokens: 31 # the paper's 32 counts the root
  depth: 8
  top_k: 4
  train: null

replay:
  folds: 4

train:
  features: paper
  hidden_layers: 2
  hidden_size: 256
  learning_rate: 0.001
  batch_size: 65536
  epochs: 20
  seed: 42
  threshold: 6

export:
  warm_cache: true
  tuning_tokens: 32768

evaluate:
  prompts_per_workload: 20
