import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hvd.base.source_code import source_files
from hvd_stages.cli import STAGE_NAMES
from hvd_stages.pipeline import STAGES
from hvd_train.common.config_file import build_config, read_sections
from hvd_train.report.write import PLOTS
from preloaded import preloaded_hvd_train
from runs import sentences, write_config, write_jsonl

ROOT = Path(__file__).parents[2]
PIPELINE = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]


def test_dvc_declares_what_each_stage_reads():
    assert list(PIPELINE) == STAGE_NAMES
    for stage in STAGES:
        deps = [Path(dep) for dep in PIPELINE[stage.name]["deps"]]
        assert tuple(dep.name for dep in deps if dep.parts[0] == "artifacts") == stage.reads
        code = {file.relative_to(ROOT) for file in source_files(stage.module)}
        assert {file for file in code if not any(map(file.is_relative_to, deps))} == set()


def test_packaged_configs_are_valid_and_have_the_sections_that_dvc_watches():
    keys = (
        stage["params"][0]["configs/${config}.yaml"]
        for stage in PIPELINE.values()
        if "params" in stage
    )
    watched = {key.partition(".")[0] for some in keys for key in some}
    for path in (ROOT / "configs").glob("*.yaml"):
        assert build_config(read_sections(path)).model_fields_set == watched


@pytest.fixture
def project(tmp_path, model_folder):
    project = tmp_path / "project"
    for folder in ("pipeline", "stages"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("dvc.yaml", ".dvcignore", ".dvc/config", ".dvc/.gitignore", ".gitignore"):
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, project / name)
    (project / "params.yaml").write_text((ROOT / "params.yaml").read_text().replace("demo", "tiny"))
    (project / "configs").mkdir()
    shutil.move(write_config(tmp_path, model_folder), project / "configs")
    return project


@pytest.fixture
def commands(tmp_path, finished):
    """`finished` has compiled the kernels, which another worker may be doing just now."""
    with preloaded_hvd_train(tmp_path / "bin") as folder:
        yield folder


@pytest.mark.long
def test_two_experiments_rerun_only_what_changed_and_can_be_compared(project, commands, tmp_path):
    environment = {
        **os.environ,
        "PATH": os.pathsep.join(
            [str(commands), str(Path(sys.executable).parent), os.environ["PATH"]]
        ),
        "DVC_NO_ANALYTICS": "1",
        "DVC_SITE_CACHE_DIR": str(tmp_path / "site"),
    }

    def run(command):
        done = subprocess.run(
            command, shell=True, cwd=project, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def experiment(options):
        return re.findall(r"Running stage '(\w+)'", run(f"dvc exp run {options}"))

    run("git init -q && git config user.name test && git config user.email test@example.com")
    run("git add . && git commit -qm Start")
    assert experiment("--name first") == STAGE_NAMES
    again = experiment("--name second -S train.learning_rate=0.03")
    assert again == ["train", "export", "evaluate", "report"]

    changes = json.loads(run("dvc metrics diff first second --json"))
    assert any(change["diff"] for change in changes["artifacts/tiny/report/summary.yaml"].values())
    shown = run("dvc exp show --only-changed --drop '.*/|Created' --md").splitlines()
    assert any("second" in line and "0.03" in line for line in shown)
    for table in (shown, run("dvc metrics diff first second").splitlines()):
        assert max(map(len, table)) <= 120, "\n".join(table)
    plots = json.loads(run("dvc plots diff first second --json"))["data"]
    assert {Path(name).stem for name in plots} == PLOTS.keys()
    for [plot] in plots.values():
        assert {row["rev"] for row in plot["content"]["data"]["values"]} == {"first", "second"}

    assert run("dvc status --json").strip() == "{}"
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in sentences(62)])
    assert "prompts" in json.loads(run("dvc status --json"))
