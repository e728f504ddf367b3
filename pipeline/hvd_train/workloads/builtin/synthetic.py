"""The built-in workloads. They are synthetic: written for this project, not anyone's traffic."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from hvd_train.workloads.builtin.edit_tasks import edit_tasks
from hvd_train.workloads.conversation import Conversation, Tool, user_message


def synthetic_file(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.yaml")


def synthetic_conversations(name: str) -> Iterator[Conversation]:
    data = yaml.safe_load(synthetic_file(name).read_text(encoding="utf-8"))
    if name == "edit":
        return edit_tasks(data["prompt"], data["instructions"])
    written = list({"tools": _tool_calls, "sql": _queries, "chat": _chats}[name](data))
    numbered = [replace(each, source=f"{name} row {n}") for n, each in enumerate(written, 1)]
    # The files are arranged by topic; a limit should draw on all topics.
    random.Random(0).shuffle(numbered)
    return iter(numbered)


def _tool_calls(data: dict[str, Any]) -> Iterator[Conversation]:
    for toolbox in data["toolboxes"]:
        tools = [_tool(name, **details) for name, details in toolbox["tools"].items()]
        for request in toolbox["requests"]:
            yield Conversation(
                "", [user_message(request)], tools, group=next(iter(toolbox["tools"]))
            )


def _tool(name: str, does: str, takes: dict[str, str]) -> Tool:
    properties = {argument: {"type": kind} for argument, kind in takes.items()}
    parameters = {"type": "object", "properties": properties, "required": list(takes)}
    function = {"name": name, "description": does, "parameters": parameters}
    return {"type": "function", "function": function}


def _queries(data: dict[str, Any]) -> Iterator[Conversation]:
    for name, database in data["databases"].items():
        schema = "\n".join(f"CREATE TABLE {table};" for table in database["tables"])
        for question in database["questions"]:
            text = data["prompt"].format(schema=schema, question=question)
            yield Conversation("", [user_message(text)], group=name)


def _chats(data: dict[str, Any]) -> Iterator[Conversation]:
    for prompts in data.values():
        for prompt in prompts:
            yield Conversation("", [user_message(prompt)])
