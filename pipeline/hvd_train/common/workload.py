"""One entry of a config's `prompts.workloads`."""

import re
from pathlib import Path
from string import Formatter
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator, model_validator

PAPER_NAMES = (
    *("delegate52", "fineedit", "repobench", "swe_bench", "magicoder", "mbpp", "bfcl", "spider"),
    *("hotpotqa", "musique", "2wikimultihopqa", "infinitebench", "cnn_dailymail", "govreport"),
    *("alpaca", "mt_bench"),
)


class Workload(BaseModel):
    """Where prompts come from, and how to read them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    builtin: Literal["edit", "tools", "sql", "chat"] | None = None
    dataset: str | None = None
    path: Path | None = None
    subset: str | None = None
    split: str | None = None
    column: str | None = None
    format: str | None = None
    response: str | None = None
    tools: str | None = None
    group: str | None = None
    time: str | None = None
    limit: PositiveInt | None = None

    @property
    def is_public(self) -> bool:
        """A local file may hold anyone's text, even in the layout of a public dataset."""
        return bool(self.builtin) or (self.dataset in PAPER_NAMES and not self.path)

    @property
    def tools_file(self) -> Path | None:
        """`tools`, where it names a file of schemas rather than a column."""
        if self.tools and self.tools.lower().endswith((".json", ".jsonl")):
            return Path(self.tools)
        return None

    @field_validator("dataset")
    @classmethod
    def _check_dataset(cls, name: str | None) -> str | None:
        if name is None or name in PAPER_NAMES or re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            return name
        raise ValueError(
            f"unknown dataset {name!r}; use a hub id (owner/name) or one of "
            + ", ".join(PAPER_NAMES)
        )

    @field_validator("format")
    @classmethod
    def _check_format(cls, template: str | None) -> str | None:
        if template is not None and not format_columns(template):
            raise ValueError("the format names no column; write one in braces, as in {question}")
        return template

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.builtin:
            kind, allowed = "builtin", {"builtin"}
        elif self.dataset in PAPER_NAMES:
            kind = f"dataset: {self.dataset}"
            allowed = {"dataset", "path", "subset", "split", "group", "time"}
        elif self.dataset:
            kind, allowed = "a hub id", set(type(self).model_fields) - {"path"}
        elif self.path:
            kind, allowed = "path", set(type(self).model_fields) - {"subset", "split"}
        else:
            raise ValueError("the workload has no source; set builtin, dataset or path")
        for key, value in self:
            if value is not None and key not in allowed and key != "limit":
                raise ValueError(f"{key} does not go with {kind}; remove one of them")
        if self.column and self.format:
            raise ValueError("column does not go with format; remove one of them")
        return self


def format_columns(template: str) -> list[str]:
    """The columns that a `format` names. Anything but a plain name is a ValueError."""
    cure = "write plain column names such as {question}, and {{ or }} for a literal brace"
    try:
        fields = [field[1:] for field in Formatter().parse(template)]
    except ValueError as error:
        raise ValueError(f"the format has an unmatched brace; {cure}") from error
    columns = []
    for name, spec, conversion in fields:
        if name is None:
            continue
        if spec or conversion or not re.fullmatch(r"[\w -]+", name):
            raise ValueError(f"the format's field {name!r} is not a plain name; {cure}")
        columns.append(name)
    return columns
