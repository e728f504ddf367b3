"""The paper's sixteen datasets: where each lives, and which function writes its prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from hvd_train.workloads.datasets import paper_prompts as prompts
from hvd_train.workloads.datasets.hub import HubSource
from hvd_train.workloads.rows import Row


@dataclass(frozen=True)
class PaperDataset:
    hub: HubSource
    prompts: Callable[[Row], prompts.Prompts]
    # Small and stored by topic, so that its first rows would be a poor sample.
    shuffle: bool = False


PAPER_DATASETS = {
    "delegate52": PaperDataset(
        HubSource("microsoft/delegate52", split="test"), prompts.delegate52, shuffle=True
    ),
    "fineedit": PaperDataset(
        HubSource("YimingZeng/FineEdit_bench", split="", files="*{split}*.json*"), prompts.fineedit
    ),
    "repobench": PaperDataset(
        HubSource("tianyang/repobench_python_v1.1", split="cross_file_first"), prompts.repobench
    ),
    "swe_bench": PaperDataset(
        HubSource("SWE-bench/SWE-bench_Verified", split="test"), prompts.swe_bench, shuffle=True
    ),
    "magicoder": PaperDataset(
        HubSource("ise-uiuc/Magicoder-Evol-Instruct-110K"), prompts.magicoder
    ),
    "mbpp": PaperDataset(HubSource("google-research-datasets/mbpp", "full", "test"), prompts.mbpp),
    "bfcl": PaperDataset(HubSource("llamastack/bfcl_v3"), prompts.bfcl, shuffle=True),
    "spider": PaperDataset(
        HubSource("NBAmine/xlangai-spider-with-context", split="validation"),
        prompts.spider,
        shuffle=True,
    ),
    "hotpotqa": PaperDataset(
        HubSource("hotpotqa/hotpot_qa", "distractor", "validation"), prompts.multi_hop
    ),
    "musique": PaperDataset(HubSource("dgslibisey/MuSiQue", split="validation"), prompts.musique),
    # The repository holds a loading script, which `datasets` refuses.
    "2wikimultihopqa": PaperDataset(
        HubSource("xanhho/2WikiMultihopQA", split="dev", files="{split}.parquet"), prompts.multi_hop
    ),
    # Its files' column types disagree, so loading it by name fails.
    "infinitebench": PaperDataset(
        HubSource(
            "xinrongzhang2022/InfiniteBench", split="longbook_sum_eng", files="{split}.jsonl"
        ),
        prompts.infinitebench,
    ),
    "cnn_dailymail": PaperDataset(
        HubSource("abisee/cnn_dailymail", "3.0.0", "test"), prompts.cnn_dailymail
    ),
    "govreport": PaperDataset(
        HubSource("ccdv/govreport-summarization", "document", "test"), prompts.govreport
    ),
    "alpaca": PaperDataset(HubSource("tatsu-lab/alpaca"), prompts.alpaca),
    "mt_bench": PaperDataset(
        HubSource("HuggingFaceH4/mt_bench_prompts"), prompts.mt_bench, shuffle=True
    ),
}
