"""Takes the chat template off encoded prompts: the paper's Table 4."""

import re
from contextlib import suppress

from hvd.base.errors import HVDError
from hvd.requests.chat import Chat
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace
from hvd_train.prompts.template import target_chat

_MARK = "\ue000"  # a character that no template holds
_PROBES = (("user", "assistant", "user"), ("system", "user"))

Samples = list[tuple[Trace, list[int]]]


def without_template(config: Config, samples: Samples) -> Samples:
    chat = target_chat(config)
    return [(trace, bare_prompt(chat, prompt)) for trace, prompt in samples]


def bare_prompt(chat: Chat, prompt: list[int]) -> list[int]:
    """Its messages, with blank lines between them. A prompt with none stays as it is."""
    pieces = set(chat.tokenizer.all_special_tokens)
    for roles in _PROBES:
        with suppress(HVDError):  # not every template takes a system message
            probe = chat.render([{"role": role, "content": _MARK} for role in roles])
            pieces.update(piece for piece in probe.split(_MARK) if piece.strip())
    template = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    messages = re.split(template, chat.tokenizer.decode(prompt))
    text = "\n\n".join(message for message in messages if message.strip())
    return chat.encode_text(text) if text else prompt
