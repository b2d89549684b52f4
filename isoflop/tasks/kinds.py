"""What differs between the kinds of task: how rows are encoded, the objective, and how an answer is read out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from isoflop.data.tokenizer import Tokenizer
from isoflop.decoding.generation import generate_ids
from isoflop.models.config import ModelConfig
from isoflop.objectives.finetuning import Classification, Similarity, Supervised, Tagging, head_of
from isoflop.objectives.question_answering import QuestionAnswering
from isoflop.objectives.text_to_text import TextToText
from isoflop.pretrained import Model
from isoflop.settings import require_positive
from isoflop.tasks import encoding
from isoflop.tasks.encoding import Example, Reading
from isoflop.tasks.forward import outputs
from isoflop.tasks.task import Kind, Split
from isoflop.training.devices import Execution

Prediction = dict[str, Any]  # the answer itself comes first
Inputs = Sequence[tuple[str, ...]]


@dataclass(frozen=True)
class Predictor:
    """A model that is ready to answer rows of one kind."""

    model: Model
    kind: Kind
    reading: Reading
    execution: Execution

    def encode(self, split: Split) -> list[Example]:
        return KINDS[self.kind].examples(split, self.model.tokenizer, self.model.config, self.reading)

    def predict(self, inputs: Inputs) -> tuple[list[Prediction], int]:
        """A prediction for each row, and how many rows were cut."""
        examples = self.encode(Split(list(inputs), [None] * len(inputs)))
        return list(KINDS[self.kind].read(self, inputs, examples)), rows_cut(examples)

    def outputs(self, examples: Sequence[Example]) -> list[np.ndarray]:
        objective = KINDS[self.kind].objective()
        trained = head_of(self.model)
        same = trained if trained and trained.head == objective.head else objective
        return outputs(self.model, same, examples, self.execution) if examples else []


def rows_cut(examples: Iterable[Example]) -> int:
    return len({example.row for example in examples if example.truncated})


def _labels(predictor: Predictor, inputs: Inputs, examples: list[Example]) -> Iterator[Prediction]:
    names = predictor.model.labels
    logits = np.array(predictor.outputs(examples)).reshape(-1, len(names))
    for best, row in zip(logits.argmax(-1).tolist(), _softmax(logits).tolist(), strict=True):
        yield {"label": names[best], "probability": row[best], "probabilities": dict(zip(names, row, strict=True))}


def _numbers(predictor: Predictor, inputs: Inputs, examples: list[Example]) -> Iterator[Prediction]:
    return ({"value": float(logits[0])} for logits in predictor.outputs(examples))


def _tags(predictor: Predictor, inputs: Inputs, examples: list[Example]) -> list[Prediction]:
    tags: list[list[str]] = [[] for _ in inputs]
    for example, logits in zip(examples, predictor.outputs(examples), strict=True):
        tags[example.row] += [predictor.model.labels[tag] for tag in logits[example.places].argmax(-1)]
    return [{"tags": found, "words": list(words)} for words, found in zip(inputs, tags, strict=True)]


def _spans(predictor: Predictor, inputs: Inputs, examples: list[Example]) -> Iterator[Prediction]:
    """Over all windows, the span whose two logits have the greatest sum. `start` counts characters."""
    longest = predictor.reading.answer_length
    for row, windows in groupby(zip(examples, predictor.outputs(examples), strict=True), lambda pair: pair[0].row):
        _, first, last, probability = max((_best_span(*window, longest) for window in windows), key=itemgetter(0))
        text = inputs[row][1][first:last].lstrip()  # some tokenizers count the space before a word as part of it
        yield {"answer": text.rstrip(), "start": last - len(text), "probability": probability}


def _best_span(example: Example, logits: np.ndarray, longest: int) -> tuple[float, int, int, float]:
    """Its score, the characters at which it starts and ends, and its probability within the window."""
    if example.characters is None or not len(example.characters):
        return 0, 0, 0, 0.0
    starts, ends = logits[example.passage : example.passage + len(example.characters)].T
    longest = min(longest, len(ends))
    later = np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, longest - 1), constant_values=-np.inf), longest)
    first, further = divmod(int((starts[:, None] + later).argmax()), longest)
    last = min(first + further, len(ends) - 1)
    probability = float(_softmax(starts)[first] * _softmax(ends)[last])
    return starts[first] + ends[last], int(example.characters[first, 0]), int(example.characters[last, 1]), probability


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _texts(predictor: Predictor, inputs: Inputs, examples: list[Example]) -> Iterator[Prediction]:
    model, reading = predictor.model, predictor.reading
    beams = reading.beams if reading.beams > 1 else None
    settings = {"beams": beams, "max_new_tokens": reading.answer_length, "precision": predictor.execution.precision}
    for ids in generate_ids(model, [example.ids for example in examples], **settings):
        yield {"text": model.tokenizer.decode(ids, special=False).strip()}


@dataclass(frozen=True)
class Handling:
    objective: type[Supervised]
    encode: Callable[[Split, Tokenizer, ModelConfig, Reading], Iterable[Example]]
    read: Callable[[Predictor, Inputs, list[Example]], Iterable[Prediction]]
    reading: Reading  # fine-tuning's default. A setting that is 0 here does not apply to the kind
    name: str  # of the head, for people

    def examples(self, split: Split, tokenizer: Tokenizer, model: ModelConfig, reading: Reading) -> list[Example]:
        return list(self.encode(split, tokenizer, model, reading)) if split.inputs else []


KINDS: dict[Kind, Handling] = {
    "classification": Handling(Classification, encoding.texts, _labels, Reading(128), "a classifier"),
    "similarity": Handling(Similarity, encoding.texts, _numbers, Reading(128), "a head for one number"),
    "tagging": Handling(Tagging, encoding.sentences, _tags, Reading(128), "a tagger"),
    "question_answering": Handling(
        QuestionAnswering, encoding.passages, _spans, Reading(384, 30, 128), "a head for answer spans"
    ),
    "text_to_text": Handling(
        TextToText, encoding.answered_prompts, _texts, Reading(512, 256, beams=1), "a language-model head"
    ),
}


def kind_of(model: Model) -> Kind | None:
    """The kind of task that the model's head answers."""
    head = head_of(model) or ("span_head" in model.parameters and QuestionAnswering())
    head = head or (model.config.architecture != "encoder" and TextToText())
    return next((kind for kind, handling in KINDS.items() if type(head) is handling.objective), None)


@dataclass(frozen=True)
class ReadingConfig:
    """None follows the model and the kind of task."""

    length: int | None = None  # tokens of a text, of a prompt, or of a window
    answer_length: int | None = None  # tokens of a span, or of a written answer
    stride: int | None = None  # tokens of a passage that one window shares with the next
    beams: int | None = None
    max_dev_rows: int | None = None  # scores a fixed sample of so many rows of each dev split

    def __post_init__(self) -> None:
        require_positive(self, "length", "answer_length", "stride", "beams", "max_dev_rows")

    def reading(self, default: Reading, model: ModelConfig, kind: Kind) -> Reading:
        """These settings, of those that apply to the kind, within what the model can read."""
        given = {name: getattr(self, name) for name in ("length", "answer_length", "stride", "beams")}
        chosen = replace(default, **{name: value for name, value in given.items() if value and getattr(default, name)})
        answer = chosen.answer_length
        if kind == "text_to_text" and model.architecture == "decoder":  # its positions hold both prompt and answer
            answer = min(answer, max(model.max_length // 2, model.max_length - chosen.length))
            return replace(chosen, length=min(chosen.length, model.max_length - answer), answer_length=answer)
        return replace(chosen, length=min(chosen.length, model.max_length), answer_length=min(answer, model.max_length))
