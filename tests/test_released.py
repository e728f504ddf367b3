"""What was released keeps working: its names, and the files that it wrote."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from hvd import Decoder
from hvd.base.settings import METHODS
from hvd_train.common.config import Config
from hvd_train.training.dataset import Candidates, States
from runs import hvd_train, table
from surface import surface

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return [json.loads(line) for line in Path("expected.jsonl").read_text().splitlines()]


def test_every_released_name_still_exists(finished):
    today = surface(Config, finished.output)
    for kind, names in json.loads((RELEASED / "surface.json").read_text()).items():
        assert names
        assert set(names) - set(today[kind]) == set()


@pytest.mark.parametrize("method", [None, *METHODS[:-1]])
def test_its_bundle_gives_the_same_tokens(released, method):
    decoder = Decoder.from_pretrained("out/export", method=method)
    for row in released:
        assert decoder.generate(row["messages"], 24).token_ids == row["token_ids"]


def test_its_saved_cache_still_drafts(released):
    decoder, row = Decoder.from_pretrained("out/export", method="suffix"), released[-1]
    before = decoder.fork().generate(row["messages"], 24).stats.cycles
    decoder.load_cache("saved_cache.safetensors")
    assert decoder.generate(row["messages"], 24).stats.cycles < before


def test_its_tables_open_and_its_traces_are_reused(released):
    output, before = Path("out"), {it: table(Path("out"), it) for it in ("traces", "replay")}
    assert sum(len(labels) for _, labels in States(output / "replay", "train").blocks()) > 100
    assert next(Candidates(output / "replay" / "candidates", "train").blocks())[1].any()
    result = hvd_train("tiny.yaml", output, "report.compare=[out/evaluate/metrics.json]")
    assert "0 new, 24 reused" in result.stderr
    assert all(table(output, it)[rows.columns].equals(rows) for it, rows in before.items())
    assert [it.name for it in output.glob("set-aside/*")] == ["export-1"]  # its manifest was edited


def test_its_damaged_traces_are_made_again_and_files_added_to_it_stay(released):
    """Its stamps list no files, and its tables have no checksums."""
    output, before = Path("out"), table(Path("out"), "traces")["output_ids"]
    rows = pq.read_table(shard := next(output.glob("traces/*")))
    outputs = rows["output_ids"].combine_chunks()[::-1]
    pq.write_table(rows.set_column(2, rows.field(2), outputs), shard)
    for name in ("prompts/notes.txt", "replay/notes.json"):
        (output / name).write_text("mine")
    assert "24 new, 0 reused" in hvd_train("tiny.yaml", output, "--stage", "replay").stderr
    assert table(output, "traces")["output_ids"].equals(before)
    assert [path.read_text() for path in output.rglob("notes.*")] == ["mine", "mine"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["hvd.api.cli", "--help"],
        ["hvd.api.cli", "generate", "--bundel", "x"],
        ["hvd_stages.cli", "--help"],
        ["hvd_stages.cli", "--config", "demo.yaml", "train.epohcs=1"],
        ["hvd_stages.cli", "--config", "demo.yaml", "--stage", "trian"],
    ],
)
def test_help_and_mistakes_import_nothing_slow(arguments):
    code = f"import atexit, sys; from {arguments[0]} import app"
    code += "; atexit.register(lambda: print(*sys.modules)); app()"
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments[1:]], capture_output=True, text=True
    )
    assert (done.returncode == 0) == ("--help" in arguments)
    assert {"typer", "torch", "transformers", "numpy", "pyarrow"} & {*done.stdout.split()} == {
        "typer"
    }
