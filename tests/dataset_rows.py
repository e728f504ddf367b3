"""Made-up rows in the hub layout of each of the paper's datasets. Answers all say SECRET."""

import json
from pathlib import Path


def delegate52(n):
    edit = {"prompt_id": "sort", "target_state": "sorted", "prompt": f"Sort list {n}."}
    return {
        "sample_id": f"list{n}",
        "states": [
            {
                "state_id": "basic_state",
                "context": ["list.txt"],
                "solution_folder": "basic_state",
                "prompts": [edit],
            },
            {
                "state_id": "sorted",
                "context": ["sorted.txt"],
                "solution_folder": "sorted",
                "prompts": [{"target_state": "basic_state", "prompt": "SECRET"}],
            },
        ],
        "metadata": {"start_state": "basic_state"},
        "files": {
            "basic_state/list.txt": f"pears {n}\napples",
            "basic_state/logo.png": "base64:SECRET",
            "basic_state/other.txt": None,
            "distractor_context/notes.txt": "SECRET",
        },
    }


def bfcl(n):
    parameters = {"type": "dict", "properties": {"type": {"type": "float"}}}
    return {
        "id": f"simple_{n}",
        "subset": "simple",
        "turns": json.dumps([[{"role": "user", "content": f"Halve {n}."}]]),
        "functions": json.dumps([{"name": "math.halve", "parameters": parameters}]),
        "ground_truth": "SECRET",
    }


ROW_MAKERS = {
    "delegate52": delegate52,
    "fineedit": lambda n: {
        "context": f"The barn has {n} doors.",
        "edit_request": "Make it a shed.",
        "edit_content": "SECRET",
    },
    "repobench": lambda n: {
        "repo_name": f"farm/tool{n}",
        "file_path": "main.py",
        "context": [{"identifier": "size", "path": "util.py", "snippet": f"size = {n}"}],
        "import_statement": "from util import size",
        "cropped_code": "def area():",
        "next_line": "SECRET",
    },
    "swe_bench": lambda n: {
        "repo": f"farm/tool{n}",
        "problem_statement": f"Counting stops at {n}.",
        "patch": "SECRET",
    },
    "magicoder": lambda n: {"instruction": f"Print {n} stars in C.", "response": "SECRET"},
    "mbpp": lambda n: {
        "task_id": n,
        "text": f"Write a function that adds {n}.",
        "test_list": [f"assert add(0) == {n}"],
        "code": "SECRET",
    },
    "bfcl": bfcl,
    "spider": lambda n: {
        "db_id": f"farm{n}",
        "context": f"CREATE TABLE hens{n} (age NUMBER);",
        "question": "How many hens are there?",
        "query": "SECRET",
    },
    "hotpotqa": lambda n: {
        "question": f"Where is mill {n}?",
        "context": {"title": ["Mill"], "sentences": [[f"Mill {n} is old.", " It is in Elm."]]},
        "answer": "SECRET",
    },
    "musique": lambda n: {
        "question": f"Who built bridge {n}?",
        "paragraphs": [{"title": "Bridge", "paragraph_text": f"Ada built bridge {n}."}],
        "question_decomposition": [{"question": "SECRET"}],
        "answer": "SECRET",
    },
    "2wikimultihopqa": lambda n: {
        "question": f"How tall is tower {n}?",
        "context": json.dumps([["Tower", [f"Tower {n} is red.", "It is 9 m tall."]]]),
        "answer": "SECRET",
    },
    "infinitebench": lambda n: {
        "context": f"Chapter {n}. The fox slept.",
        "input": "Who slept?",
        "options": ["The fox", "The hen"],
        "answer": ["SECRET"],
    },
    "cnn_dailymail": lambda n: {"article": f"Road {n} reopened today.", "highlights": "SECRET"},
    "govreport": lambda n: {"report": f"Agency {n} met its budget.", "summary": "SECRET"},
    "alpaca": lambda n: {
        "instruction": "Spell the number.",
        "input": str(n),
        "output": "SECRET",
        "text": "SECRET",
    },
    "mt_bench": lambda n: {"question_id": n, "turns": [f"Name {n} rivers.", "SECRET"]},
}


def write_rows(name, folder, count):
    """A JSON Lines file of `count` distinct rows, each one prompt in a group of its own."""
    path = Path(folder) / f"{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(ROW_MAKERS[name](n)) + "\n" for n in range(count)))
    return path
