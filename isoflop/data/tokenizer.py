"""One tokenizer class for every vocabulary, on top of the `tokenizers` library."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from isoflop.data.locations import locate
from isoflop.data.special_tokens import SpecialTokens
from isoflop.data.tokenizer_chat import render_chat
from isoflop.data.tokenizer_families import sentinel, set_template
from isoflop.data.tokenizer_files import PATTERNS, ROLES, from_description, read_tokenizer
from isoflop.data.words import WHOLE, word_pattern
from isoflop.errors import UserError
from isoflop.files import as_path, digest, is_remote

SUBFOLDER = "tokenizer"  # where a token store and a run keep theirs
TEXTS_AT_ONCE, REMEMBERED_CHARACTERS = 1000, 2_000_000
# For one text and for two. The end token is all that these architectures see between documents in pre-training.
GENERATIVE_TEMPLATES = {
    "decoder": ("{eos_token} $A", "{eos_token} $A {eos_token} $B"),
    "encoder_decoder": ("$A {eos_token}", "$A {eos_token} $B {eos_token}"),
}
# Where Transformers' `clean_up_tokenization_spaces` removes spaces, in its order.
LOOSE_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Encoded(NamedTuple):
    """One framed input."""

    ids: list[int]
    segments: list[int]
    truncated: bool


class Tokenizer:
    """Text to ids and back. Get one from `load_tokenizer` or `train_tokenizer`."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
        """`settings` is what tokenizer_config.json keeps: the token for each of `ROLES`, any chat template, ..."""
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._settings = dict(settings)
        self._added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        self._roles: dict[str, int] = {role: self._added[settings[role]] for role in ROLES if role in settings}
        self.forget_words()

    def forget_words(self) -> None:
        self._known: dict[str, tuple[int, ...]] = {}  # the ids of the words that `encode_inputs` has met
        self._remembered = 0  # their characters

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    @cached_property
    def special(self) -> SpecialTokens:
        roles = self._roles
        end = roles.get("sep_token", roles.get("eos_token"))
        assert end is not None
        marked = [index for index, token in self._backend.get_added_tokens_decoder().items() if token.special]
        return SpecialTokens(
            vocabulary_size=self.size,
            pad=roles.get("pad_token", end),
            start=roles.get("cls_token", roles.get("bos_token")),
            end=end,
            mask=roles.get("mask_token"),
            sentinels=self._sentinels,
            all=tuple(sorted({*marked, *self._sentinels, *roles.values()})),
        )

    @cached_property
    def ends(self) -> tuple[int, ...]:
        """The ids that end a generated text: the end token, then any others that the model's files name."""
        others = () if "cls_token" in self._roles else self._settings.get("end_ids", ())  # an encoder's mean nothing
        return tuple(dict.fromkeys([self.special.end, *others]))

    @cached_property
    def chat_template(self) -> str | None:
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), None)
        return template or None

    @cached_property
    def hash(self) -> str:
        """Covers all that decides the ids, and nothing else."""
        description = json.loads(self._backend.to_str())
        parts = ("added_tokens", "normalizer", "pre_tokenizer", "model")
        return digest([[description[part] for part in parts], self._templates, self._roles])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without framing. As in a corpus, "[MASK]" is just text."""
        return [encoding.ids for encoding in self.plain.encode_batch_fast(list(texts), add_special_tokens=False)]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """Like `encode`, but the result also knows which characters each token covers."""
        return self.plain.encode_batch(list(texts), add_special_tokens=False)

    def encode_inputs(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, max_length: int | None = None
    ) -> list[Encoded]:
        """Framed ids, as from a Transformers tokenizer: "[MASK]" is the mask, and the longer text is cut first."""
        sides = [self._encode_by_word(side) for side in (texts, pairs) if side is not None]
        results = [Encoded(*self.frame(*row), truncated=False) for row in zip(*sides, strict=True)]
        if max_length is None:
            return results
        self.room(max_length, texts=1 if pairs is None else 2)
        too_long = [row for row, result in enumerate(results) if len(result.ids) > max_length]
        inputs = [texts[row] if pairs is None else (texts[row], pairs[row]) for row in too_long]
        self._backend.enable_truncation(max_length)
        try:
            cut = self._backend.encode_batch_fast(inputs)
        finally:
            self._backend.no_truncation()
        for row, encoding in zip(too_long, cut, strict=True):
            results[row] = Encoded(encoding.ids, encoding.type_ids, truncated=True)
        return results

    def _encode_by_word(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Ids without framing, special tokens included."""
        if self._word is WHOLE:
            yield from (each.ids for each in self._backend.encode_batch_fast(list(texts), add_special_tokens=False))
            return
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            if self._remembered > REMEMBERED_CHARACTERS:
                self.forget_words()
            known, rows = self._known, list(map(self._word.findall, texts[start : start + TEXTS_AT_ONCE]))
            new = list(set().union(*rows).difference(known))
            # As one sequence, since an Encoding costs as much to make as a word does to tokenise.
            encoding = self._backend.encode(new, is_pretokenized=True, add_special_tokens=False)
            pieces: list[list[int]] = [[] for _ in new]
            for number, index in zip(encoding.word_ids, encoding.ids, strict=True):
                pieces[number].append(index)  # type: ignore[index]
            known.update(zip(new, map(tuple, pieces), strict=True))
            self._remembered += sum(map(len, new))
            yield from (list(itertools.chain.from_iterable(map(known.__getitem__, words))) for words in rows)

    @cached_property
    def _word(self) -> re.Pattern:
        description = json.loads(self._backend.to_str())
        return WHOLE if description["model"].get("dropout") else word_pattern(description, finds_special=True)

    def prompt_ids(self, text: str, chat: bool | None = None) -> list[int]:
        """The ids that a model generates from: `text` framed, or as a user's turn in the chat template.

        `chat=None` uses the chat template if there is one.
        """
        if chat and not self.chat_template:
            raise UserError("This model has no chat template. Leave out the chat setting, or use an instruct model.")
        if chat is False or not self.chat_template:
            return self._backend.encode(text).ids
        tokens = {role: self._settings[role] for role in self._roles}
        return self._backend.encode(render_chat(self.chat_template, text, tokens), add_special_tokens=False).ids

    def encode_words(self, sentences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Each word's pieces, as in running text. A word that has none, such as a control character, is unknown."""
        spelled = [[(self.space if place else "") + word for place, word in enumerate(words)] for words in sentences]
        distinct = list(set(itertools.chain.from_iterable(spelled)))
        pieces = dict(zip(distinct, self.encode(distinct), strict=True))
        unknown = [self._roles.get("unk_token", self.special.pad)]
        return [[list(pieces[word] or unknown) for word in words] for words in spelled]

    @cached_property
    def space(self) -> str:
        """What text that continues other text must start with: nothing, if the tokenizer supplies the space."""
        word, twice = self.encode(["a", "a a"])
        return "" if word + word == twice else " "

    def frame(self, first: list[int], second: list[int] | None = None) -> tuple[list[int], list[int]]:
        """The ids and segments of one or two texts in the tokenizer's template, such as [CLS] a [SEP] b [SEP]."""
        texts = [first] if second is None else [first, second]
        ids: list[int] = []
        segments: list[int] = []
        for text, token, segment in self._templates[len(texts) - 1]:
            part = [token] if text is None else texts[text]
            ids += part
            segments += [segment] * len(part)
        return ids, segments

    def framed_for(self, architecture: str, from_scratch: bool = False) -> "Tokenizer":
        """With [CLS] text [SEP], which only an encoder is pre-trained on, replaced by that architecture's template.

        A model pre-trained here `from_scratch` has met no other framing either, such as Llama's <s> or a chat template.
        """
        framed, last = self.frame([-1])[0], self.special.end
        known = [[-1], [last, -1]] if architecture == "decoder" else [[-1, last]]
        is_foreign = from_scratch and (framed not in known or self.chat_template)
        frames_like_bert = framed == [self._roles.get("cls_token"), -1, last]
        if architecture not in GENERATIVE_TEMPLATES or not (frames_like_bert or is_foreign):
            return self
        [end] = self.pieces([last])
        kept = ("pad_token", "unk_token", "mask_token")
        roles = {role: self._settings[role] for role in kept if role in self._roles} | {"eos_token": end}
        if architecture == "decoder":
            roles["bos_token"] = end
        backend = from_description(json.loads(self._backend.to_str()))
        set_template(backend, roles, *GENERATIVE_TEMPLATES[architecture])
        return Tokenizer(backend, roles)

    def stems_from(self, other: "Tokenizer") -> bool:
        """Whether this is `other`, as it is or as `framed_for` gives it."""
        ways = itertools.product(("encoder", *GENERATIVE_TEMPLATES), (False, True))
        return any(self.hash == other.framed_for(*way).hash for way in ways)

    def room(self, length: int, texts: int) -> int:
        """How many of `length` positions the template leaves for one or two texts."""
        framing = len(self._templates[texts - 1]) - texts
        if length < framing + texts:
            raise UserError(f"A length of {length} leaves no room for text. Use at least {framing + texts}.")
        return length - framing

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The vocabulary's spelling of each id; "" for the spare ids of a model with a padded table."""
        return [self._backend.id_to_token(int(index)) or "" for index in ids]

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        """The text of the ids. `special=False` leaves out special tokens, as Transformers' `skip_special_tokens`."""
        text = self._backend.decode([int(index) for index in ids], skip_special_tokens=not special)
        return text if special else self._tidy(text)

    def decode_settled(self, ids: Sequence[int]) -> str:
        """The start of `decode(ids, special=False)` that no further id can change."""
        ids = list(ids)
        # A run of byte pieces is decoded as a whole, and one bad byte spoils all of it.
        while ids and (ids[-1] in self.special.all or re.fullmatch("(<0x..>)?", self.pieces(ids[-1:])[0])):
            ids.pop()
        text = self._backend.decode(ids, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
        while self._tidies and " " in text[-3:]:  # this may be the start of one of LOOSE_SPACES
            text = text[:-1]
        return self._tidy(text)

    def _tidy(self, text: str) -> str:
        for loose in LOOSE_SPACES if self._tidies else ():
            text = text.replace(loose, loose.strip())
        return text

    @cached_property
    def _tidies(self) -> bool:
        is_asked = self._settings.get("clean_up_tokenization_spaces", False)
        return is_asked and not isinstance(self._backend.model, tokenizers.models.BPE)

    @cached_property
    def word_starts(self) -> np.ndarray:
        """bool [size]: whether each id begins a word. Special tokens do."""
        pieces = self.pieces(range(self.size))
        if isinstance(self._backend.model, tokenizers.models.WordPiece):
            continuation = self._backend.model.continuing_subword_prefix
            starts = np.array([not piece.startswith(continuation) for piece in pieces])
        else:
            # Byte-level vocabularies spell space, line feed and tab as these letters.
            spaces = ("▁",) if self._backend.token_to_id("▁") is not None else ("Ġ", "Ċ", "ĉ", " ")
            starts = np.array([piece.startswith(spaces) for piece in pieces])
        starts[list(self.special.all)] = True
        return starts

    def save(self, folder: str | Path, segments: bool = True) -> None:
        """Writes files that `load_tokenizer` and Transformers read.

        `segments=False` keeps Transformers from returning `token_type_ids`, for models that do not take them.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        segments = segments and "cls_token" in self._roles and any(self.frame([0], [0])[1])
        config = {
            # Unless a class is named, Transformers takes the model's, which ignores the steps in tokenizer.json.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *(["token_type_ids"] if segments else []), "attention_mask"],
            **{key: value for key, value in self._settings.items() if key != "end_ids"},
        }
        if len(self.ends) > 1:  # Transformers then reads no id from config.json, so T5's first token is here too
            generation = {"eos_token_id": self.ends, "decoder_start_token_id": self.special.pad}
            (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    @cached_property
    def _sentinels(self) -> tuple[int, ...]:
        """mT5 has them as ordinary pieces that begin a word, and the others as added tokens."""
        ids: list[int] = []
        for name in map(sentinel, itertools.count()):
            if (index := self._added.get(name, self._backend.token_to_id(f"▁{name}"))) is None:
                break
            ids.append(index)
        return tuple(ids)

    @cached_property
    def _templates(self) -> list[list[tuple[int | None, int, int]]]:
        """For one text and for two, each slot's (text, or None for a fixed token; token; segment)."""
        token = self._backend.id_to_token(self.special.end)  # the one text that is sure to be a single token
        probes = [self._backend.encode(token), self._backend.encode(token, token)]
        return [list(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True)) for probe in probes]

    @cached_property
    def plain(self) -> tokenizers.Tokenizer:
        """A copy that never finds a special token in text."""
        description = json.loads(self._backend.to_str())
        if description["model"]["type"] == "Unigram":
            # A unigram model matches its special pieces like any others. It never sees a space, so this hides them.
            vocabulary = description["model"]["vocab"]
            for token in description["added_tokens"]:
                if token["special"] and token["id"] < len(vocabulary):
                    vocabulary[token["id"]][0] = token["content"] = " " + token["content"]
        plain = from_description(description)
        plain.encode_special_tokens = True
        return plain


def load_tokenizer(source: str | Path) -> Tokenizer:
    """From a folder (of a tokenizer, model, token store or run), a vocabulary file, or a Hub name `org/name`."""
    if is_remote(source) and (as_path(source) / SUBFOLDER).is_dir():  # so that no array or checkpoint is copied
        source = as_path(source) / SUBFOLDER
    path = Path(source).expanduser()
    if not path.is_file():
        path = locate(source, PATTERNS)
        if (path / SUBFOLDER).is_dir():
            path /= SUBFOLDER
    return Tokenizer(*read_tokenizer(path, name=str(source)))
