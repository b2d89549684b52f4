"""Writes the files that both sides read: a model with random weights, and uneven texts of made-up words."""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from benchmarks.contender import FIRST_WORD, random_tokens
from benchmarks.works import SWEEP_TASKS, Work

DEV_ROWS = 500
SPECIAL = {"pad_token": "[PAD]", "eos_token": "[END]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
LLAMA = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
LLAMA |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
MODELS = {
    "bert-tiny": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
    ),
    "distilbert": lambda: transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()),
    "t5-small": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0)),
    "llama-135m": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, eos_token_id=1)),
}


def write(work: Work, folder: Path) -> None:
    torch.manual_seed(0)
    model, generator = MODELS[work.model](), np.random.default_rng(0)
    model.save_pretrained(folder / "model")
    size = model.config.vocab_size
    words = [*SPECIAL.values(), "[MASK]", *(f"w{index}" for index in range(len(SPECIAL) + 1, size))]
    vocabulary = {word: index for index, word in enumerate(words)}
    if work.kind == "decoding":
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        transformers.TokenizersBackend(tokenizer_object=backend, **SPECIAL).save_pretrained(folder / "model")
        rows = random_tokens((work.batch, work.length), size).tolist()
        (folder / "prompts.json").write_text(json.dumps([row[index % 8 :] for index, row in enumerate(rows)]))
        return
    transformers.BertTokenizer(vocabulary).save_pretrained(folder / "model")

    def write_rows(path: Path, count: int) -> None:
        lengths = np.clip(generator.lognormal(np.log(work.length), 0.5, count), 1, 120).astype(int)
        texts = [" ".join(words[index] for index in generator.integers(FIRST_WORD, size, each)) for each in lengths]
        path.parent.mkdir(exist_ok=True)
        path.write_text("sentence\tlabel\n" + "".join(f"{text}\t{row % 2}\n" for row, text in enumerate(texts)))

    if work.kind == "prediction":
        return write_rows(folder / "rows.tsv", work.batch)
    for task in range(SWEEP_TASKS):
        write_rows(folder / f"task{task}" / "train.tsv", work.batch * work.steps)
        write_rows(folder / f"task{task}" / "dev.tsv", DEV_ROWS)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    write(Work(**json.loads(sys.argv[1])), Path(sys.argv[2]))
