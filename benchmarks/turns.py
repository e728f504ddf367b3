"""Times a conversation with and without the last turn's keys and values.

python benchmarks/turns.py artifacts/smollm2_360m data/mt_bench/question.jsonl

Each row's `turns` are asked in one long conversation.
"""

import json
from itertools import islice
from pathlib import Path

import typer

from hvd import Decoder
from hvd.base.commands import command
from hvd.engine.last_turn import LastTurn
from interleaving import interleave, print_table


def main(run: Path, questions: Path, turns: int = 6, max_new_tokens: int = 64):
    reusing = Decoder.from_pretrained(run / "export")
    reusing.fork().generate([1, 2, 3], 4)
    rereading = reusing.fork()

    def reread(messages):
        rereading._tenant.last_turn = LastTurn()
        return rereading.generate(messages, max_new_tokens)

    contenders = {"reread": reread, "reused": lambda chat: reusing.generate(chat, max_new_tokens)}
    asked = (
        turn for line in questions.read_text().splitlines() for turn in json.loads(line)["turns"]
    )
    messages, rows = [], []
    for question in islice(asked, turns):
        messages.append({"role": "user", "content": question})
        seconds, results = interleave(contenders, [messages])
        (first,), (second,) = results.values()
        length = len(reusing._chat.encode_messages(messages))
        rows.append((length, *(f"{s[0]:.2f}" for s in seconds.values()), first.text == second.text))
        messages.append({"role": "assistant", "content": first.text})
    print_table(["prompt tokens", *(f"{name}, s" for name in contenders), "same"], rows)


if __name__ == "__main__":
    typer.run(command()(main))
