# The file in configs/ that `dvc repro` runs.
config: demo
