"""Lists today's names, in the form that released/surface.json has those of the manual in."""

import dataclasses
import inspect
import json
import re
from importlib import import_module, resources
from pathlib import Path
from typing import get_args

import pyarrow.parquet as pq
import typer
import yaml
from prometheus_client import generate_latest

import hvd
from hvd.base.settings import METHODS
from hvd.serving.builtin.settings import ServerSettings
from hvd.serving.settings import ServingSettings
from hvd.serving.vllm import plugin
from hvd_stages.cli import STAGE_NAMES
from hvd_train.common.config import Config
from runs import hvd_app, train_app


def signature(name, function):
    yield name
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    for place, it in enumerate(parameters, 1):
        if it.kind == it.POSITIONAL_OR_KEYWORD:
            yield f"{name}({place})"
        if it.kind == it.VAR_KEYWORD:
            for keywords in get_args(it.annotation):
                yield from (f"{name}({option}=)" for option in keywords.__annotations__)
        else:
            yield from (f"{name}({it.name}=)", f"{name}({it.name}={it.default!r})")


def python_names():
    yield from hvd.__all__
    yield from signature("Decoder", hvd.Decoder)
    for owner in (hvd.Decoder, hvd.Predictor):
        for name, member in inspect.getmembers(owner):
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from signature(f"{owner.__name__}.{name}", member)
            else:
                yield f"{owner.__name__}.{name}"
    stats = hvd.Result.__annotations__["stats"]
    for name, kind in (("Result", hvd.Result), ("Result.stats", stats)):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    piece = get_args(inspect.signature(hvd.Decoder.stream).return_annotation)[0]
    yield from (f"piece.{name}" for name in dir(piece))


def flags():
    commands = {f"hvd {name}": it for name, it in typer.main.get_command(hvd_app).commands.items()}
    for name, command in {**commands, "hvd-train": typer.main.get_command(train_app)}.items():
        yield name
        yield from (
            f"{name} {flag}" for it in command.params for flag in it.opts + it.secondary_opts
        )
    # `hvd serve` hands the flags that it does not know to the engine.
    yield from (f"hvd serve --{name.replace('_', '-')}" for name in ServerSettings.model_fields)


def config_keys(model=Config, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if hasattr(kind, "model_fields"):
                yield from config_keys(kind, f"{prefix}{name}.")


def choices():
    yield from (f"method {name}" for name in METHODS)
    yield from (f"stage {name}" for name in STAGE_NAMES)
    yield from (f"config {it.name}" for it in resources.files("hvd_stages.configs").iterdir())
    yield from (f"vllm method {name}" for name in (plugin.NAME, *plugin.WITH_HEAD.values()))
    yield from (f"speculator_options {name}" for name in ServingSettings.model_fields)


def counters():
    import_module("hvd.serving.counters")
    return re.findall(r"^# TYPE (\w+)", generate_latest().decode(), re.MULTILINE)


def variables():
    """Those that the code names. What each one does has a test of its own."""
    files = Path(hvd.__file__).parents[1].rglob("*.py")
    return [name for file in files for name in re.findall(r'"([A-Z_]+)"', file.read_text())]


NAMES = {
    "python": python_names,
    "flags": flags,
    "config": config_keys,
    "choices": choices,
    "counters": counters,
    "variables": variables,
}


def keys_in(value, prefix):
    """A key also goes by `*`, which stands for any method, workload or concurrency."""
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}{key}"
        yield from keys_in(item, f"{prefix}{key}.")
        yield from keys_in(item, f"{prefix}*.")


def written_keys(output):
    for name in ("prompts/summary.json", "export/manifest.json", "evaluate/metrics.json"):
        yield from keys_in(json.loads((output / name).read_text()), f"{name} ")
    for path in output.glob("report/summary.yaml"):
        yield from keys_in(yaml.safe_load(path.read_text()), "report/summary.yaml ")
    for path in output.glob("evaluate/prompts/*.json"):
        yield from keys_in(json.loads(path.read_text()), "evaluate/prompts ")
    for name in ("prompts", "traces", "replay", "replay/candidates"):
        schema = pq.read_schema(next((output / name).glob("*.parquet")))
        yield from (f"{name} {column}" for column in schema.names)
