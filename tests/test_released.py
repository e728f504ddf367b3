"""What was released keeps working: its names, and the files that it wrote."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from hvd import Decoder, Predictor
from hvd.base.settings import METHODS
from hvd_train.common.config_file import build_config, read_sections
from hvd_train.common.corpus import read_traces, whole_prompts
from hvd_train.common.stage_folder import StageFolder
from hvd_train.evaluate.timing import Timer
from hvd_train.training.dataset import Candidates, States
from runs import hvd_train, table
from servers import running
from surface import NAMES, written_keys

RELEASED = Path(__file__).parent / "released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
FIRST, SECOND = RELEASES = "bb2c9e0", "5baccc8"
QUICK = "train.epochs=2", "train.hidden_size=16", "train.acceptance.epochs=1"

pytestmark = pytest.mark.usefixtures("cheap_drafts")


def only(release):
    return pytest.mark.parametrize("release", [release])


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def released(release, tmp_path, monkeypatch):
    """Works in a copy of that release's folder, and gives its requests."""
    monkeypatch.chdir(shutil.copytree(RELEASED / release, tmp_path / "released"))
    shutil.copytree(RELEASED / "model", "model")
    shutil.copy(RELEASED / "rows.jsonl", ".")
    return lines_of(Path("expected.jsonl"))


@pytest.mark.parametrize("kind", NAMES)
def test_every_name_in_the_manual_still_exists(kind):
    assert SURFACE[kind]
    assert set(SURFACE[kind]) - set(NAMES[kind]()) == set()


def test_every_route_in_the_manual_still_answers():
    bodies = {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    }
    with running(model=RELEASED / "model") as served:
        found = {
            f"{verb} {route}": served.http.request(verb, route, json=bodies.get(route)).status_code
            for verb, route in map(str.split, SURFACE["routes"])
        }
    assert found == dict.fromkeys(SURFACE["routes"], 200)


@only(SECOND)
def test_every_key_in_the_manual_is_still_written(released):
    """It takes a timed run and an estimate to write them all."""
    hvd_train(
        "tiny.yaml", "out", "evaluate.without_template=true", "evaluate.prompts_per_workload=3"
    )
    hvd_train(None, "log", "--prompts", "logs", "evaluate.baseline=out/export", *QUICK)
    assert set(SURFACE["keys"]) - {*written_keys(Path("out")), *written_keys(Path("log"))} == set()


@pytest.mark.parametrize(
    ("release", "method"),
    [
        (it, method)
        for it in RELEASES
        for method in (None, *METHODS)
        if (it, method) != (FIRST, "sv")
    ],
)
def test_its_bundle_gives_the_same_tokens(released, method):
    decoder = Decoder.from_pretrained("out/export", method=method)
    for row in released:
        assert decoder.generate(row["messages"], 24).token_ids == row["token_ids"]


def test_its_bundle_opens_whole(released):
    bundle = Predictor.load("out/export").bundle
    written = json.loads(Path("out/export/manifest.json").read_text())
    today = bundle.manifest.model_dump(mode="json", exclude_unset=True)
    assert {key: today[key] for key in written} == written
    assert all(bundle.check(name) for name in written["sha256"])
    training = [
        it.output.tolist() for it in read_traces(Path("out")) if it.request.split == "train"
    ]
    assert sorted(it.tolist() for it in bundle.warm_cache(260).outputs) == sorted(training)


def test_its_saved_cache_still_drafts_and_loses_nothing(released):
    decoder, row = Decoder.from_pretrained("out/export", method="suffix"), released[-1]
    before = decoder.fork().generate(row["messages"], 24).stats.cycles
    decoder.load_cache("saved_cache.safetensors")
    decoder.save_cache("again.safetensors")
    old, new = (safetensors.numpy.load_file(f"{it}.safetensors") for it in ("saved_cache", "again"))
    assert [name for name in old if new[name].tolist() != old[name].tolist()] == []
    assert decoder.generate(row["messages"], 24).stats.cycles < before


def test_its_tables_open_and_its_traces_are_reused(released, release, monkeypatch):
    monkeypatch.setattr(
        "hvd_train.simulation.loops._USUAL_SHARE", 0
    )  # those runs learnt from loops
    output = Path("out")
    before = {it: table(output, it) for it in ("prompts", "traces", "replay")}
    assert len(read_traces(output)) == 24
    assert sum(len(labels) for _, labels in States(output / "replay", "train").blocks()) > 100
    assert next(Candidates(output / "replay" / "candidates", "train").blocks())[1].any()
    result = hvd_train("tiny.yaml", output, "--stage", "traces")
    hvd_train("tiny.yaml", output, "report.compare=[out/evaluate/metrics.json]")
    assert "0 new, 24 reused" in result.stderr
    assert all(table(output, it)[rows.columns].equals(rows) for it, rows in before.items())
    edited = ["export-1"] if release == FIRST else []  # its manifest was
    assert [it.name for it in output.glob("set-aside/*")] == edited


@only(SECOND)
@pytest.mark.parametrize(
    "stage", ["prompts", "traces", "drafter", "replay", "train", "export", "evaluate"]
)
def test_its_stamps_and_journals_vouch_for_its_files(released, stage):
    stamp = json.loads(Path(f"out/.hvd/{stage}.json").read_text())
    folder = StageFolder(Path("out"), stage)
    assert (folder.is_fresh(stamp["read"]), folder.digest) == (True, stamp["wrote"])
    Path(f"out/.hvd/{stage}.json").unlink()  # so the journal alone must know them
    with StageFolder(Path("out"), stage).writing("anew"):
        pass
    assert not [path for path in Path("out", stage).rglob("*") if path.is_file()]
    assert not Path("out/set-aside").exists()


@only(SECOND)
def test_its_timing_record_opens_whole(released):
    (path,) = Path("out/evaluate/prompts").iterdir()
    config = build_config(read_sections(Path("tiny.yaml")))
    kept = Timer(config, Predictor.load("out/export"), path.parent)._kept(path)
    assert {"sha256", *kept} == json.loads(path.read_text()).keys()


@only(SECOND)
@pytest.mark.usefixtures("finished")  # a run that was not private may have come before
def test_its_log_trains_a_private_bundle_on_every_call(released):
    lines = lines_of(*Path("logs").iterdir())
    hvd_train(None, "mine", "--prompts", "logs", "--stage", "export", "prompts.strict=true", *QUICK)
    traces = read_traces(Path("mine"))
    prompts = whole_prompts([trace.request for trace in traces])
    found = [(ids.tolist(), it.output.tolist()) for ids, it in zip(prompts, traces, strict=True)]
    assert sorted(found) == sorted((it["prompt_token_ids"], it["token_ids"]) for it in lines)
    assert len({it.request.group for it in traces}) == len({it["session_id"] for it in lines})
    decoder = Decoder.from_pretrained("mine/export")
    results = [decoder.generate(row["messages"], 24) for row in released]
    assert [it.token_ids for it in results] == [row["token_ids"] for row in released]
    assert all(it.stats.accepted for it in results)
    written = [path for path in Path("mine").rglob("*") if not path.is_symlink()]
    assert [path for path in written if path.stat().st_mode & 0o077] == []


@only(FIRST)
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
