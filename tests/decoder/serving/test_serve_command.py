import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from hvd import HVDError
from hvd.serving.vllm import settings
from hvd.serving.vllm.settings import read_settings
from runs import error_of, hvd
from tiny import save_tiny, tiny_tokenizer

HEAD = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 260}


def printed(bundle, *options):
    result = hvd("serve", "--bundle", bundle, "--print", *options)
    assert result.exit_code == 0, result.output
    return shlex.split(result.stdout.replace("$(mktemp -d)", "folder"))


def value(words, option):
    assert words.count(option) == 1
    text = words[words.index(option) + 1]
    return json.loads(text) if option.endswith("-config") else text


def test_it_binds_to_loopback_and_sends_no_telemetry(finished, model_folder):
    words = printed(finished.bundle, "--port", "9000", "--enforce-eager")
    assert words[words.index("serve") + 1] == str(model_folder)
    assert value(words, "--host") == "127.0.0.1"
    assert "VLLM_NO_USAGE_STATS=1" in words
    assert words[-3:] == ["--port", "9000", "--enforce-eager"]
    assert value(words, "--speculative-config")["method"] == "custom_class"
    assert read_settings(value(words, "--additional-config")).bundle == str(finished.bundle)


def test_the_users_options_win(finished):
    options = ["--host", "::1", "--dtype=bfloat16", "--additional_config", '{"theirs": 1}']
    words = printed(finished.bundle, *options, "--no-remember", "--draft-tokens", 7)
    assert value(words, "--host") == "::1"
    assert "--dtype" not in words
    additional = value(words, "--additional-config")
    assert additional["theirs"] == 1
    assert not read_settings(additional).remember
    assert value(words, "--speculative-config")["num_speculative_tokens"] == 7


def test_a_head_is_used_unless_refused(finished, tmp_path):
    model = save_tiny(tmp_path / "model", num_hidden_layers=6)
    (tmp_path / "head").mkdir()
    config = {**HEAD, "draft_vocab_size": 100, "architectures": ["LlamaForCausalLMEagle3"]}
    (tmp_path / "head" / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))
    options = ["--model", model, "--head", tmp_path / "head"]
    drafts = value(printed(finished.bundle, *options), "--speculative-config")
    assert (drafts["method"], drafts["model"]) == ("eagle3", str(tmp_path / "head"))
    assert "both given" in error_of(
        hvd("serve", "--bundle", finished.bundle, *options, "--no-head")
    )


def test_a_shell_reads_the_printed_command_as_it_was_meant(finished, tmp_path):
    bundle = shutil.copytree(finished.bundle, tmp_path / "it's $(touch made) `x` é")
    fake = tmp_path / "vllm"
    fake.write_text('#!/bin/sh\ntest -d "$PROMETHEUS_MULTIPROC_DIR" && printf "%s\\n" "$@"\n')
    fake.chmod(0o755)
    text = hvd("serve", "--bundle", bundle, "--print").stdout
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    words = subprocess.check_output(["sh", "-c", text], cwd=tmp_path, env=environment, text=True)
    assert value(words.splitlines(), "--additional-config") == {"hvd": {"bundle": str(bundle)}}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--speculative-config", "{}"], "decides --speculative-config"),
        (["--speculative_config.method=ngram"], "decides --speculative-config"),
        (["--worker-cls=a.B"], "decides --worker-cls"),
        (["--additional-config", "[1]"], "one JSON object"),
        (["--additional-config.a", "1"], "one JSON object"),
        (["--additional-config"], "one JSON object"),
        (["--method", "sv"], "cannot use the method 'sv'"),
        (["--head", "./missing"], "no such folder"),
        (["another/model"], "--model"),
    ],
)
def test_bad_options_are_named(finished, options, message):
    assert message in error_of(hvd("serve", "--bundle", finished.bundle, "--print", *options))


def test_wrong_bundles_and_models_are_named(finished, model_folder, tmp_path):
    assert "not a bundle" in error_of(hvd("serve", "--bundle", tmp_path))
    serve = ["serve", "--bundle", finished.bundle]
    assert "not an EAGLE3 head" in error_of(hvd(*serve, "--head", model_folder))
    tiny_tokenizer(extra=["<other>"]).save_pretrained(save_tiny(tmp_path / "other"))
    assert "another tokenizer" in error_of(hvd(*serve, "--model", tmp_path / "other"))
    with pytest.raises(HVDError, match="bundle: Field required"):
        read_settings({})


@pytest.mark.parametrize("found", ["0.34.0", "0.33.0rc1", "0.33.01"])
def test_an_untested_vllm_is_refused_by_name(finished, monkeypatch, found):
    monkeypatch.setattr(settings, "version", lambda name: found)
    assert f"not been tested with vLLM {found}" in error_of(
        hvd("serve", "--bundle", finished.bundle)
    )


def test_a_local_build_of_the_tested_vllm_takes_over_the_process(finished, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(settings, "version", lambda name: "0.33.0+cpu")
    monkeypatch.setattr(os, "execve", lambda *arguments: calls.append(arguments))
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    hvd("serve", "--bundle", finished.bundle)
    [(program, words, environment)] = calls
    assert program == sys.executable
    shown = printed(finished.bundle)
    assert words[words.index("serve") :] == shown[shown.index("serve") :]
    assert environment["VLLM_USE_V2_MODEL_RUNNER"] == "0"
    assert environment["PROMETHEUS_MULTIPROC_DIR"] == str(tmp_path)
