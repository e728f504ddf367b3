"""The packaged configs, installed as `hvd_stages.configs`."""
