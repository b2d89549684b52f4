"""Compare ways of pre-training language models at equal compute. docs/python.md describes the names below."""

import importlib
from typing import Any

# Imported on first use, so that `isoflop --help` and `isoflop status` need not wait for JAX.
_HOMES = {
    "UserError": "errors",
    "load_tokenizer": "data.tokenizer",
    "train_tokenizer": "data.tokenizer_training",
    "prepare": "data.store",
    "flops": "training.requests",
    "pretrain": "training.requests",
    "load": "training.loading",
    "finetune": "tasks.finetuning",
    "task": "tasks.sources",
    "mixture": "tasks.sources",
    "evaluate": "tasks.evaluation",
    "predict": "tasks.evaluation",
    "generate": "decoding.generation",
    "export": "hub.writing",
    "fill_mask": "inference",
    "hidden_states": "inference",
    "replaced_tokens": "inference",
    "arm": "studies.definition",
    "study": "studies.definition",
    "plan": "studies.planning",
    "run": "studies.bundle",
    "bundle": "studies.bundle",
    "restore": "studies.bundle",
    "status": "studies.status",
    "report": "studies.bundle",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'isoflop' has no attribute '{name}'")
    return getattr(importlib.import_module(f"isoflop.{_HOMES[name]}"), name)
