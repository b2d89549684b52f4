"""What people call columns and languages."""

import re

from isoflop.tasks.glue import GLUE

_LANGUAGES = (
    "Arabic ar ara, Bengali bn ben, Bulgarian bg bul, Chinese zh zho, Czech cs ces, Danish da dan, Dutch nl nld, "
    "English en eng, Estonian et est, Finnish fi fin, French fr fra, German de deu, Greek el ell, Hebrew he heb, "
    "Hindi hi hin, Hungarian hu hun, Indonesian ind, Italian it ita, Japanese ja jpn, Korean ko kor, Norwegian nb nor, "
    "Persian fa fas, Polish pl pol, Portuguese pt por, Romanian ro ron, Russian ru rus, Spanish es spa, "
    "Swahili sw swa, Swedish sv swe, Thai th tha, Turkish tr tur, Ukrainian uk ukr, Vietnamese vi vie"
)
LANGUAGE_OF = {code.lower(): codes[0] for codes in map(str.split, _LANGUAGES.split(", ")) for code in codes}

# Columns, as `column_key` writes them, in order of preference.
IDS = ("id", "index", "idx", "qid", "guid", "uid", "rowid", "pairid", "unnamed:0", "")
CLASSES = ("label", "labels", "goldlabel", "class", "category", "sentiment", "intent", "topic", "emotion")
NUMBERS = ("score", "similarity", "relatedness", "relatednessscore", "similarityscore")
SUMMARIES = ("summary", "highlights", "tldr", "abstract", "headline", "title")
REPLIES = ("output", "response", "completion", "translation", "tgt", "answers", "answer")
TAGS = ("nertags", "tags", "postags", "upos")
LABELS = (*CLASSES, *NUMBERS, "rating", "stars", "target", "targets", "targettext", *TAGS, *REPLIES, *SUMMARIES[:3])
REQUESTS = ("instruction", "prompt", "question", "input", "inputs", "inputtext", "query")
TEXTS = (
    *("text", "sentence", "review", "tweet", "comment", "message", "content", "body", "document", "article"),
    *("dialogue", "utterance", "tokens", "words", "source", "sourcetext", "src", *REQUESTS),
)


def column_key(name: str) -> str:
    """`Sentence 1` and `sentence_1` are one column, and so are `fr` and `French`."""
    key = re.sub(r'[\s_#."\ufeff-]+', "", name.casefold())
    return LANGUAGE_OF.get(key, key).lower()


def language(name: str) -> str:
    return LANGUAGE_OF.get(column_key(name), name)


GLUE_COLUMNS = {name: tuple(map(column_key, layout.columns)) for name, layout in GLUE.items()}
QUESTIONS = (("question", "context"), ("question", "passage"))
PAIRS = (
    *(columns[:2] for columns in GLUE_COLUMNS.values() if len(columns) == 3),
    *((f"{stem}{first}", f"{stem}{second}") for stem in ("text", "sentence") for first, second in ("12", "ab")),
    ("premise", "hypothesis"),
    *QUESTIONS,
    ("question", "answer"),
    ("query", "passage"),
    ("query", "document"),
    ("instruction", "input"),
    ("instruction", "context"),
)
KNOWN = {*IDS, *LABELS, *TEXTS, *map(column_key, LANGUAGE_OF)}.union(*PAIRS, *GLUE_COLUMNS.values()) - {""}
