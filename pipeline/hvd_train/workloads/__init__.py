"""Workloads: from a config entry to conversations. docs/own-data.md is the manual."""

from hvd_train.workloads.conversation import BadRow, Conversation
from hvd_train.workloads.paper import PAPER_DATASETS
from hvd_train.workloads.reading import check_reachable, read_workload, workload_files
from hvd_train.workloads.spec import Workload

__all__ = [
    "PAPER_DATASETS",
    "BadRow",
    "Conversation",
    "Workload",
    "check_reachable",
    "read_workload",
    "workload_files",
]
