"""Pre-training on tweets from scratch as BERTweet did: MLM on short inputs, with a cased BPE vocabulary of their own.

    isoflop run tweets --corpus tweets.txt --tasks wnut17/ --out runs/tweets

The default fits a CPU. BERTweet's own size is `model=roberta-base model.vocabulary_size=64000 length=128`.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm, study


def get_config() -> ConfigDict:
    config = study(model="modern-tiny")
    config.budgets = [1e13]
    config.arms = {"mlm": arm("mlm")}
    config.tokenizer.kind, config.tokenizer.lowercase = "bpe", False
    return config
