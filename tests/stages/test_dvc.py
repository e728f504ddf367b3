import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from hvd.base.source_code import source_files
from hvd_stages.cli import STAGE_NAMES
from hvd_stages.pipeline import STAGES
from hvd_train.common.config_file import build_config, read_sections
from hvd_train.report.write import PLOTS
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


def test_repro_reruns_only_what_changed(tmp_path, model_folder):
    project = tmp_path / "project"
    for folder in ("pipeline", "stages"):
        shutil.copytree(ROOT / folder, project / folder)
    for name in ("dvc.yaml", ".dvcignore", ".dvc/config", ".gitignore"):
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, project / name)
    (project / "params.yaml").write_text("config: tiny\n")
    (project / "configs").mkdir()
    config = Path(shutil.move(write_config(tmp_path, model_folder), project / "configs"))
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def dvc(*arguments):
        environment = {**os.environ, "PATH": path, "DVC_SITE_CACHE_DIR": str(tmp_path / "site")}
        command = [sys.executable, "-m", "dvc", *arguments]
        done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def repro(*targets):
        done = dvc("repro", *targets)
        return re.findall(r"Running stage '(\w+)'", done.stdout), done.stderr

    assert repro()[0] == STAGE_NAMES
    assert repro()[0] == []
    assert "speedup_p10" in dvc("metrics", "show", "--json").stdout
    plots = json.loads(dvc("plots", "show", "--json").stdout)["data"]
    assert {Path(name).stem for name in plots} == PLOTS.keys()
    assert all(plot["content"]["data"]["values"] for [plot] in plots.values())
    config.write_text(config.read_text().replace("epochs: 3", "epochs: 3\n  learning_rate: 0.002"))
    assert repro()[0] == ["train", "export", "evaluate", "report"]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in sentences(62)])
    stages, notes = repro("replay")
    assert stages == ["prompts", "traces", "replay"]
    assert "2 new, 60 reused" in notes
