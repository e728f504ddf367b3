"""The target's chat template, as every stage must apply it."""

from datetime import datetime

from hvd.requests.chat import Chat
from hvd_train.common.config import Config
from hvd_train.common.target import target_tokenizer

# What a template that prints the date is told, so that the same files always give the same ids.
_NOW = datetime(2026, 1, 1)


def target_chat(config: Config) -> Chat:
    return Chat(target_tokenizer(config.target), config.prompts.template_options, now=_NOW)
