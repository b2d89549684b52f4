"""Turns a SentencePiece model file into a vocabulary of the `tokenizers` library."""

from collections.abc import Container, Sequence
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import models

_Message: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_KINDS = _Message.SentencePiece

Scored = Sequence[tuple[str, float]]


class SentencePieceModel:
    """The parts of the file that decide ids."""

    def __init__(self, content: bytes) -> None:
        message = _Message.FromString(content)
        self.kind = {1: "Unigram", 2: "BPE"}.get(message.trainer_spec.model_type, "word or character")
        self.pieces = [(piece.piece, piece.score) for piece in message.pieces]
        self.control = [piece.piece for piece in message.pieces if piece.type in (_KINDS.CONTROL, _KINDS.UNKNOWN)]
        self.user_defined = [piece.piece for piece in message.pieces if piece.type == _KINDS.USER_DEFINED]
        self.byte_fallback: bool = message.trainer_spec.byte_fallback
        self.character_map: bytes = message.normalizer_spec.precompiled_charsmap


def build_model(kind: str, pieces: Scored, unknown: str, special: Container[str], byte_fallback: bool) -> models.Model:
    """A "Unigram" or "BPE" model whose ids are the places in `pieces`."""
    ids = {piece: index for index, (piece, _) in enumerate(pieces)}
    if kind == "Unigram":
        return models.Unigram(list(pieces), ids[unknown], byte_fallback)
    # SentencePiece keeps no merges: it joins whichever two neighbours make the earliest piece.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids and piece not in special
    ]
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)
