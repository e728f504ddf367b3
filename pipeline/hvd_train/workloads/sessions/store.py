"""Calls in a temporary database, so that memory does not grow with the logs."""

import hashlib
import json
import sqlite3
from typing import Any

from hvd.base.keys import UNKEYED
from hvd_train.workloads.conversation import Call, Message, Tool

_HALF = 16  # a message's key is two digests of this length: of its gist, and of all of it
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE parts (key TEXT PRIMARY KEY, body BLOB);
CREATE TABLE bodies (call INTEGER PRIMARY KEY, fields TEXT, keys TEXT, tools TEXT);
CREATE TABLE calls (
    id INTEGER PRIMARY KEY, identity TEXT UNIQUE, content TEXT, length INTEGER, size INTEGER,
    time REAL, session TEXT, is_named INTEGER, follows TEXT, prompt TEXT, answer TEXT,
    text_key TEXT, rank INTEGER, chain INTEGER, has_parent INTEGER, next_prompt TEXT,
    is_retold INTEGER, owner TEXT
);
CREATE TABLE names (name TEXT, call INTEGER, PRIMARY KEY (name, call)) WITHOUT ROWID;
CREATE INDEX by_session ON calls (session, prompt, next_prompt, rank);
"""


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_HALF]


def gists(keys: list[str]) -> list[str]:
    """Of all but system messages, which may change within a session or be common to many."""
    return [key[:_HALF] for key in keys if key[0] != "s"]


class CallStore:
    """Each distinct message is stored once, however many calls repeat it.

    In `calls`, `prompt` and `answer` are digests by which a later call finds the one that it
    extends. `length` counts the prompt's messages, `size` the characters of its last, and
    `text_key` names the message of a prompt that has only one. `linking.py` fills in the rest.
    All digests and names include the call's owner, so calls of two API keys never match.
    """

    def __init__(self) -> None:
        self.db = sqlite3.connect("")  # on disk, and removed when it is closed
        self.db.row_factory = sqlite3.Row
        self.db.executescript(_SCHEMA)
        self._last: list[tuple[Message, str]] = []
        self._last_owner = UNKEYED
        self._tools: tuple[list[Tool] | None, str] | None = None
        self._loaded: dict[str, Any] = {}

    def add(self, call: Call, row: int | None = None) -> None:
        """A call that is recorded twice counts once. With `row`, it replaces that one."""
        keys = self._keys(call.messages, call.owner)
        if not self._tools or self._tools[0] != call.tools:
            self._tools = call.tools, self._save(call.tools, "")
        tools = self._tools[1]
        asked = keys[:-1] if call.answer else keys
        said = [key for key in asked if key[0] != "s"]
        content = short_digest("".join(keys) + tools)
        size = len(call.messages[asked.index(said[-1])]["content"]) if said else 0
        identity = call.identity
        if call.is_retold:
            identity = json.dumps([call.group, short_digest("".join(gists(keys)))])
        elif not identity and (call.response_id or call.time):
            identity = json.dumps([call.response_id or [call.group, call.time], content])
        identity = _own_name(call, identity)
        # Of two records, the one with more history is kept, and else the earlier one.
        better = """SELECT id, (length, -ifnull(time, 0), content) < (?, ?, ?)
            FROM calls WHERE identity = ?"""
        twin = self.db.execute(better, [len(said), -(call.time or 0), content, identity]).fetchone()
        if twin and row is None and not twin[1]:
            return
        # A prompt that opens with a tool's result goes on from the call that asked for it.
        opening_result = call.messages[keys.index(said[0])] if said else {}
        columns = {
            "id": twin[0] if twin and row is None else row,
            "identity": identity,
            "content": content,
            "length": len(said),
            "size": size,
            "time": call.time,
            "is_named": call.group is not None,
            "is_retold": call.is_retold,
            "follows": _own_name(call, call.follows or opening_result.get("tool_call_id")),
            "prompt": short_digest("".join(gists(asked))) if said else None,
            "answer": keys[-1][:_HALF] if call.answer else None,
            "text_key": said[0] if len(said) == 1 else None,
            "owner": call.owner,
        }
        marks = ", ".join("?" * len(columns))
        insert = f"REPLACE INTO calls ({', '.join(columns)}) VALUES ({marks})"
        row = self.db.execute(insert, list(columns.values())).lastrowid
        group, trace = _own_name(call, call.group), _own_name(call, call.trace)
        session = f"id {group}" if group else f"trace {trace or row}"
        self.db.execute("UPDATE calls SET session = ? WHERE id = ?", [session, row])
        fields = json.dumps(vars(call) | {"messages": None, "tools": None})
        body = [row, fields, " ".join(keys), tools]
        self.db.execute("REPLACE INTO bodies VALUES (?, ?, ?, ?)", body)
        tool_calls = (call.answer or {}).get("tool_calls", ())
        names = filter(None, [call.response_id, *(each.get("id") for each in tool_calls)])
        named = [(_own_name(call, name), row) for name in names]
        self.db.executemany("REPLACE INTO names VALUES (?, ?)", named)

    def keys(self, row: int) -> list[str]:
        [keys] = self.db.execute("SELECT keys FROM bodies WHERE call = ?", [row]).fetchone()
        return str(keys).split()

    def load(self, row: int, **changes: Any) -> Call:
        query = "SELECT fields, keys, tools FROM bodies WHERE call = ?"
        fields, keys, tools = self.db.execute(query, [row]).fetchone()
        keys = keys.split()
        known = self._loaded
        self._loaded = {k: known[k] if k in known else self.part(k) for k in [*keys, tools]}
        parts = {"messages": [self._loaded[key] for key in keys], "tools": self._loaded[tools]}
        return Call(**json.loads(fields) | parts | changes)

    def part(self, key: str) -> Any:
        [body] = self.db.execute("SELECT body FROM parts WHERE key = ?", [key]).fetchone()
        return json.loads(body)

    def _keys(self, messages: list[Message], owner: str) -> list[str]:
        """Most are those of the call before, which saves hashing its history again."""
        if owner != self._last_owner:
            self._last, self._last_owner = [], owner
        known = 0
        for message, (earlier, _) in zip(messages, self._last, strict=False):
            if message is not earlier and message != earlier:
                break
            known += 1
        self._last[known:] = [(it, self._save(it, _gist(it, owner))) for it in messages[known:]]
        return [key for _, key in self._last]

    def _save(self, part: Any, gist: str) -> str:
        body = json.dumps(part, ensure_ascii=False, default=str)
        key = gist + short_digest(body)
        # Agents cut long results, at times in the middle of a character.
        encoded = body.encode(errors="replace")
        self.db.execute("INSERT OR IGNORE INTO parts VALUES (?, ?)", [key, encoded])
        return key


def _own_name(call: Call, name: object) -> str | None:
    """Clients choose these names, and SQLite refuses half a surrogate pair."""
    return f"{call.owner} {name}".encode(errors="backslashreplace").decode() if name else None


def _gist(message: Message, owner: str) -> str:
    """Its role's initial, and a digest of what stays the same when a client sends it back."""
    calls = [each.get("id") or each["function"]["name"] for each in message.get("tool_calls", ())]
    # Digests order the sessions. Those of text without a key stay as earlier runs had them.
    said = message["content"].strip() + str(calls) + ("" if owner == UNKEYED else owner)
    return str(message["role"][0] + short_digest(said)[1:])
