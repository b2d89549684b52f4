"""Turns documents into marked ids, quickly: each distinct word is tokenised once, and processes share the work."""

import itertools
import json
import marshal
import os
import subprocess
import sys
import unicodedata
from array import array
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from isoflop.data.segments import DOCUMENT_END, MARK, SENTENCE_START, SegmentEncoder
from isoflop.data.sentences import passages, sentence_starts
from isoflop.data.tokenizer import load_tokenizer
from isoflop.data.words import word_pattern

END = ""  # follows a document's last passage

BATCH_CHARACTERS = 500_000
CHARACTERS_PER_PROCESS = 4_000_000  # less does not repay its start
MOST_PROCESSES = 4  # more would wait for the one that reads
CACHE_BYTES = 200_000_000
BYTES_PER_WORD, BYTES_PER_CHARACTER = 200, 4


def encode_documents(documents: Iterable[str], folder: Path, space: str, characters: int) -> Generator[bytes]:
    """The marked ids, in order, from the tokenizer saved in `folder`. Each document ends with the end token."""
    batches = _batches(documents, space)
    processes = min(_cores(), MOST_PROCESSES, characters // CHARACTERS_PER_PROCESS)
    if processes < 2:
        yield from map(WordEncoder(folder).encode, batches)
        return
    with ExitStack() as stack:
        idle = [stack.enter_context(_helper(folder)) for _ in range(processes)]
        busy: deque[Connection] = deque()
        for batch in batches:
            request, done = marshal.dumps(batch), b""
            if not idle:
                idle.append(busy.popleft())
                done = idle[0].recv_bytes()
            busy.append(idle.pop())
            busy[-1].send_bytes(request)
            yield done
        yield from (helper.recv_bytes() for helper in busy)


class WordEncoder:
    """Gives the ids that the tokenizer gives for whole passages, and remembers them word by word."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        description = json.loads((folder / "tokenizer.json").read_bytes())
        self._word = word_pattern(description)
        self._segments = (
            SegmentEncoder(description, self._tokenizer.plain) if SegmentEncoder.suits(description) else None
        )
        self._forget()

    def encode(self, batch: list[str]) -> bytes:
        if self._bytes > CACHE_BYTES:
            self._forget()
        known, found = len(self._ids), list[array]()
        for passage in batch:
            found += map(self._ids.__getitem__, self._words(passage))
        self._fill(list(itertools.islice(reversed(self._ids), len(self._ids) - known)))
        return b"".join(found)

    def _words(self, passage: str) -> list[str]:
        if passage == END:
            return [END]
        cuts = [0, *(start + 1 for start in sentence_starts(passage)), len(passage)]
        marked = MARK.join([passage[start:end] for start, end in itertools.pairwise(cuts)])
        # Where a normaliser drops the first character, it may shift the offsets of all that follow.
        may_vanish = unicodedata.category(passage[0]).startswith(("C", "M", "Lm"))  # a control character or an accent
        return [marked] if may_vanish else self._word.findall(marked)

    def _fill(self, words: list[str]) -> None:
        """Tokenises the words that were just met, whose arrays are still empty."""
        self._bytes += BYTES_PER_WORD * len(words) + BYTES_PER_CHARACTER * sum(map(len, words))
        if self._segments is not None:
            known = len(self._segments)
            for word, data in self._segments.encode(words).items():
                self._ids[word].frombytes(data)
            self._bytes += BYTES_PER_WORD * (len(self._segments) - known)
            words = [word for word in words if not self._ids[word]]
        plain = [word for word in words if MARK not in word]
        for word, ids in zip(plain, self._tokenizer.encode(plain), strict=True):
            self._ids[word].fromlist(ids)
        marked = [word for word in words if MARK in word]
        encodings = self._tokenizer.encode_with_offsets([word.replace(MARK, "") for word in marked])
        for word, encoding in zip(marked, encodings, strict=True):
            self._ids[word].fromlist(encoding.ids)
            for after in itertools.accumulate(map(len, word.split(MARK)[:-1])):
                if (token := encoding.char_to_token(after - 1)) is not None:
                    self._ids[word][token] |= SENTENCE_START

    def _forget(self) -> None:
        self._ids: dict[str, array] = defaultdict(partial(array, "I"))
        self._ids[END].append(self._tokenizer.special.end | DOCUMENT_END)
        self._bytes = 0
        if self._segments is not None:
            self._segments.clear()


def _batches(documents: Iterable[str], space: str) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for document in documents:
        for passage in (*passages(document, space), END):
            batch.append(passage)
            size += len(passage)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _helper(folder: Path) -> Iterator[Connection]:
    """A process that answers batches until this one hangs up or is killed.

    `multiprocessing` would either fork JAX's threads or run the user's script again.
    """
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0), ours:
        theirs.close()
        try:
            yield ours
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError("A tokenising process ended early. Did the system run out of memory?") from error


if __name__ == "__main__":
    parent, encoder = Connection(sys.stdin.fileno()), WordEncoder(Path(sys.argv[1]))
    with suppress(EOFError, OSError):
        while True:
            parent.send_bytes(encoder.encode(marshal.loads(parent.recv_bytes())))
    os._exit(0)  # the parent waits, and freeing what was remembered takes long
