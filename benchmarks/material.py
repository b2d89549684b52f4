"""Writes the files that both sides read: a model with random weights, and uneven texts of made-up words."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

import isoflop
from benchmarks.contender import FIRST_WORD, ROOT, random_tokens
from benchmarks.works import SWEEP_TASKS, Work
from isoflop.models.presets import preset

KEPT = ROOT / "runs" / "benchmark" / "models"
DEV_ROWS = 500
CORPUS_WORDS = 200_000
SPECIAL = {"pad_token": "[PAD]", "eos_token": "[END]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
LLAMA = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
LLAMA |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
TINY = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
MODELS = {
    "bert-tiny": ("BertForSequenceClassification", TINY),
    "distilbert": ("DistilBertForSequenceClassification", {}),
    "t5-small": ("T5ForConditionalGeneration", {"decoder_start_token_id": 0}),
    "llama-135m": ("LlamaForCausalLM", LLAMA | {"eos_token_id": 1}),
}


@contextmanager
def written(work: Work) -> Iterator[Path]:
    """A folder of the work's files. Another process writes them, so that this one never imports PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        if work.kind != "pretraining":
            subprocess.run([sys.executable, "-m", __name__, json.dumps(asdict(work)), folder], check=True, cwd=ROOT)
        yield Path(folder)


def write(work: Work, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if work.kind in ("preparing", "loop"):
        return write_corpus(work, folder)
    model, generator = KEPT / f"{work.model}-{work.layers or 'whole'}", np.random.default_rng(0)
    if not model.exists():
        write_model(work, model.with_name(f"{model.name}.partial"))
        model.with_name(f"{model.name}.partial").rename(model)
    if not (folder / "model").exists():
        (folder / "model").symlink_to(model)
    size = json.loads((model / "config.json").read_text())["vocab_size"]

    def write_rows(path: Path, count: int) -> None:
        lengths = np.clip(generator.lognormal(np.log(work.length), 0.5, count), 1, 120).astype(int)
        texts = [" ".join(f"w{index}" for index in generator.integers(FIRST_WORD, size, each)) for each in lengths]
        path.parent.mkdir(exist_ok=True)
        path.write_text("sentence\tlabel\n" + "".join(f"{text}\t{row % 2}\n" for row, text in enumerate(texts)))

    if work.kind == "decoding":
        rows = random_tokens((work.batch, work.length), size).tolist()
        prompts = [row[min(index % 8, len(row) - 1) :] for index, row in enumerate(rows)]
        (folder / "prompts.json").write_text(json.dumps(prompts))
    elif work.kind == "prediction":
        write_rows(folder / "rows.tsv", work.batch)
    else:
        for task in range(SWEEP_TASKS):
            write_rows(folder / f"task{task}" / "train.tsv", work.batch * work.steps)
            write_rows(folder / f"task{task}" / "dev.tsv", DEV_ROWS)


def write_corpus(work: Work, folder: Path) -> None:
    """Documents of made-up words with Zipf's frequencies, and a tokenizer trained on the first of them."""
    generator, is_latin = np.random.default_rng(0), work.script == "latin"

    def drawn(items: list[str], shape: int | tuple[int, int]) -> list:
        weights = 1 / np.arange(3, len(items) + 3)
        return np.array(items, object)[generator.choice(len(items), shape, p=weights / weights.sum())].tolist()

    letters = list("etaoinshrdlcumwfgypbvkjxqz") if is_latin else [chr(0x4E00 + code) for code in range(4000)]
    sizes = generator.integers(*((2, 10) if is_latin else (1, 4)), CORPUS_WORDS)
    words = ["".join(word[:size]) for word, size in zip(drawn(letters, (CORPUS_WORDS, 9)), sizes, strict=True)]
    space, end = (" ", ". ") if is_latin else ("", "。")
    documents = [
        "".join(space.join(row[start : start + 20]).capitalize() + end for start in range(0, len(row), 20))
        for row in drawn(words, (work.batch, work.length) if work.kind == "preparing" else (2000, 300))
    ]
    (folder / "corpus.txt").write_text("\n".join(documents), encoding="utf-8")
    (folder / "sample.txt").write_text("\n".join(documents[:1000]), encoding="utf-8")
    kind, size = (work.model, 8192) if work.kind == "preparing" else ("wordpiece", preset(work.model).vocabulary_size)
    isoflop.train_tokenizer([folder / "sample.txt"], kind, size, folder / "tokenizer")
    if work.kind == "loop":
        isoflop.prepare([folder / "corpus.txt"], folder / "tokenizer", folder / "store")


def write_model(work: Work, folder: Path) -> None:
    import tokenizers
    import transformers  # slow to import, and needed once for each model

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    name, settings = MODELS[work.model]
    config = getattr(transformers, name).config_class(**settings)
    if work.layers:
        config.num_hidden_layers = config.num_decoder_layers = work.layers
    getattr(transformers, name)(config).save_pretrained(folder)
    words = [*SPECIAL.values(), "[MASK]", *(f"w{index}" for index in range(len(SPECIAL) + 1, config.vocab_size))]
    vocabulary = {word: index for index, word in enumerate(words)}
    if work.kind == "decoding":
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.TokenizersBackend(tokenizer_object=backend, **SPECIAL).save_pretrained(folder)
    else:
        transformers.BertTokenizer(vocabulary).save_pretrained(folder)


if __name__ == "__main__":
    write(Work(**json.loads(sys.argv[1])), Path(sys.argv[2]))
