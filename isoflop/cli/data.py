"""Commands on text and tokenizers."""

from argparse import Namespace
from itertools import zip_longest

import isoflop
from isoflop.cli.parser import TEXTS, Commands
from isoflop.cli.printing import Result, fields, table

SOURCES = f"{TEXTS}; or hf://datasets/org/name"
CORPUS = f"{SOURCES}; or a token store. PATH:WEIGHT for each makes a mixture"


def register(commands: Commands) -> None:
    training = commands.add(tokenizer, "train a tokenizer", out=True)
    training.add_argument("--kind", choices=("wordpiece", "bpe", "unigram", "bytes"), default="wordpiece")
    training.add_argument("--size", type=int, required=True, help="the number of ids")
    training.add_argument("--lowercase", action="store_true")
    preparing = commands.add(prepare, "tokenise a corpus into a token store", out=True)
    preparing.add_argument("--tokenizer", required=True, help="a folder or a Hub name")
    for each in (training, preparing):
        each.add_argument("paths", nargs="+", metavar="PATH", help=SOURCES)
    showing = commands.add(tokenize, "show a text's pieces; with several tokenizers, side by side")
    showing.add_argument("tokenizers", nargs="+", metavar="TOKENIZER", help="a folder or a Hub name")
    showing.add_argument("text")


def tokenizer(options: Namespace) -> Result:
    trained = isoflop.train_tokenizer(options.paths, options.kind, options.size, options.out, options.lowercase)
    summary = {"folder": options.out, "size": trained.size}
    return summary, fields(summary)


def tokenize(options: Namespace) -> Result:
    results = []
    for source in options.tokenizers:
        loaded = isoflop.load_tokenizer(source)
        ids = loaded.encode_inputs([options.text])[0].ids
        results.append({"tokenizer": source, "ids": ids, "pieces": loaded.pieces(ids)})
    columns = [column for result in results for column in (result["pieces"], result["ids"])]
    headings = [heading for source in options.tokenizers for heading in (source, "id")]
    return results, table(headings, zip_longest(*columns, fillvalue=""))


def prepare(options: Namespace) -> Result:
    store = isoflop.prepare(options.paths, options.tokenizer, options.out)
    summary = {"folder": options.out} | {f"{split}_tokens": store.tokens(split) for split in ("train", "validation")}
    return summary, fields(summary)
