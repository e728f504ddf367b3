# Qwen3-8B with its published DFlash drafter, on the paper's datasets. It needs a large GPU, and has
# not been run on one: start with --dry-run.
target:
  model: Qwen/Qwen3-8B
  dtype: bfloat16 # this drafter is reported to fail in float16

prompts:
  seed: 42
  max_tokens: 8192
  template_options:
    enable_thinking: false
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
  max_new_tokens: 2048
  batch_tokens: 262144

cache:
  max_tokens: 5000000

drafter:
  model: z-lab/Qwen3-8B-DFlash-b16
  train: null

replay:
  folds: 4
  candidate_tokens: 400000
  drafter_tokens: 100000

train:
  epochs: 20

export:
  warm_cache: true
  tuning_tokens: 32768

evaluate:
  prompts_per_workload: 20
