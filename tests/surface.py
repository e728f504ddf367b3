"""Lists the names that users' programs may rely on."""

import dataclasses
import inspect
import json
from importlib import import_module
from typing import get_args

import typer
from prometheus_client import REGISTRY

import hvd
from runs import hvd_app, train_app


def python_names():
    for owner in (hvd.Decoder, hvd.Predictor):
        for name, member in inspect.getmembers(owner):
            is_public = owner is hvd.Decoder or name in ("load", "threshold")
            if is_public and (name == "__init__" or not name.startswith("_")):
                yield f"{owner.__name__}.{name}"
                parameters = inspect.signature(member).parameters if callable(member) else {}
                for place, it in enumerate(parameters.values()):
                    place = place if it.kind == it.POSITIONAL_OR_KEYWORD else "keyword"
                    default = "" if it.default is it.empty else f"={it.default!r}"
                    yield f"{owner.__name__}.{name}({place}: {it.name}{default})"
    yield from hvd.__all__
    (keywords,) = get_args(inspect.signature(hvd.Decoder.generate).parameters["options"].annotation)
    yield from (f"option {name}" for name in keywords.__annotations__)
    for result in (hvd.Result, hvd.Result.__annotations__["stats"]):
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))


def flags():
    commands = {f"hvd {name}": it for name, it in typer.main.get_command(hvd_app).commands.items()}
    for name, command in {**commands, "hvd-train": typer.main.get_command(train_app)}.items():
        yield from (
            f"{name} {flag}" for it in command.params for flag in it.opts + it.secondary_opts
        )


def config_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if hasattr(kind, "model_fields"):
                yield from config_keys(kind, f"{prefix}{name}.")


def keys_in(value, prefix):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}.{key}"
        yield from keys_in(item, f"{prefix}.{key}")


def surface(config_class, output):
    """`output` is a finished run on the workload `words`."""
    import_module("hvd.serving.counters")
    metrics = [
        name
        for stage in ("train", "evaluate", "report")
        for name in keys_in(json.loads((output / stage / "metrics.json").read_text()), stage)
    ]
    return {
        "python": sorted(python_names()),
        "flags": sorted(flags()),
        "config": sorted(config_keys(config_class)),
        "metrics": sorted(metrics),
        "counters": sorted(it.name for it in REGISTRY.collect() if it.name.startswith("hvd_")),
    }
