import json

import pytest

from hvd.serving.builtin.replies import Reply, ReplyParser
from tiny import CHATML, tiny_tokenizer

TYPES = {"properties": {"line": {"type": "integer"}, "text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": TYPES}}]
CALL = '{"name": "edit", "arguments": {"line": 3}}'
EDIT = [{"line": 3}]


def parsed(text, tokenizer=None, prompt="", tools=TOOLS, reason="stop"):
    """It must not matter how the text is cut into pieces."""
    tokenizer, found = tokenizer or tiny_tokenizer(), []
    for size in (1, 7, len(text)):
        parser, sent = (
            ReplyParser.for_chat(tokenizer, tokenizer.encode(prompt), tools, False),
            Reply(),
        )
        for start in range(0, len(text), size):
            sent.extend(parser.feed(text[start : start + size]))
        sent.extend(parser.feed("", reason))
        assert sent == parser.whole
        arguments = [json.loads(call["function"]["arguments"]) for call in sent.calls]
        found.append((sent.reasoning, sent.content, arguments))
    assert found[0] == found[1] == found[2]
    return found[0]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", ("", "", EDIT * 2)),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", EDIT * 2)),
        (f"Now:\n<tool_call>{CALL}", ("", "Now:", EDIT)),
        ('<tool_call>{"name": "edit"}</tool_call>', ("", "", [{}])),
        ('{"type": "function", "name": "edit", "parameters": {"line": 3}}', ("", "", EDIT)),
        (f"{CALL}; {CALL}", ("", "", EDIT * 2)),
        (f"<think>\nA <b>\n\nc\n</think>\n\n{CALL}", ("A <b>\n\nc", "", EDIT)),
        ("<think>\n\n</think>\n\nYes. \n", ("", "Yes. \n", [])),
        ("<think>not done", ("not done", "", [])),
        (
            f"<tool_call>no</tool_call><tool_call>{CALL}</tool_call>",
            ("", "<tool_call>no</tool_call>", EDIT),
        ),
        (
            '<tool_call>{"name": "edit", "arguments": {"text": "a\nb"}}',
            ("", "", [{"text": "a\nb"}]),
        ),
        (f"<tool_call>{CALL}</tool_call><tool_call>{{", ("", "<tool_call>{", EDIT)),
    ],
)
def test_qwens_and_llamas_formats(text, wanted):
    assert parsed(text) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "  a < b, <tool and <think>x</think> \n",
        'See <tool_call>{"name": "edit", oops}</tool_call> and more',
        "<tool_call>[1]</tool_call>",
        '{"name": "Oslo", "arguments": {}}',
        '{"name": "edit"}',
        "[1, 2] and so on",
    ],
)
def test_what_is_no_call_stays_content(text):
    assert parsed(text) == ("", text, [])


def test_a_call_needs_tools_and_a_prompt_may_open_the_reasoning():
    text = f"<tool_call>{CALL}</tool_call>"
    assert parsed(text, tools=[]) == ("", text, [])
    assert parsed("Hm.\n</think>\n\nNo.", prompt="assistant\n<think>\n") == ("Hm.", "No.", [])


def test_qwens_xml_keeps_indentation_and_a_cut_call_is_not_made():
    tokenizer = tiny_tokenizer("{# <function= #}" + CHATML)
    text = "<tool_call>\n<function=edit>\n<parameter=line>\n3\n</parameter>\n"
    whole = text + "<parameter=text>\n    7\n</parameter>\n</function>\n</tool_call>"
    assert parsed(whole, tokenizer) == ("", "", [{"line": 3, "text": "    7"}])
    for reason in ("length", "stop"):
        assert parsed(text, tokenizer, reason=reason) == ("", text, [])


def test_qwens_xml_follows_references_and_bears_with_missing_or_quoted_tags():
    schema = {
        "$defs": {"Place": {"type": "object"}, "Loop": {"$ref": "#/$defs/Loop"}},
        "properties": {
            "text": {"$ref": "#/$defs/Loop"},
            "at": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
            "level": {"enum": [1, 2]},
        },
    }
    text = (
        '<tool_call>\n<function=edit>\n<parameter=at>\n{"x": 1}\n'
        "<parameter=text>\na </tool_call> b\n</parameter>\n<parameter=level>\n2\n</function>"
    )
    tokenizer = tiny_tokenizer("{# <function= #}" + CHATML)
    tools = [{"type": "function", "function": {"name": "edit", "parameters": schema}}]
    for end in ("", "\n</tool_call>"):
        wanted = [{"at": {"x": 1}, "text": "a </tool_call> b", "level": 2}]
        assert parsed(text + end, tokenizer, tools=tools) == ("", "", wanted)


@pytest.mark.parametrize("text", ["[a link]", '{"city": 1'])
def test_text_that_cannot_become_a_call_is_not_held_back(text):
    assert ReplyParser(TOOLS).feed(text).content == text


def test_a_tokenizers_own_template_gives_what_parse_response_does():
    tokenizer = tiny_tokenizer(extra=["<call>", "<mind>", "</mind>"])
    call = {"open": "<call>", "close": "<end>", "content": "json", "repeats": True}
    tokenizer.response_template = {
        "start_anchor": "<start>assistant\n",
        "fields": {
            "thinking": {"open": "<mind>", "close": "</mind>"},
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": "<end>"},
        },
    }
    prompt, text = "<start>assistant\n<mind>", f" Hm </mind>\nSo.<call>{CALL}<end>"
    theirs = tokenizer.parse_response(text, prefix=prompt)
    assert parsed(text, tokenizer, prompt) == (theirs["thinking"], theirs["content"], EDIT)
