import os
import random
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# Set before JAX starts: the suite runs on 8 simulated devices, and leaves the user's compile cache alone.
DEVICE = os.environ.get("TEST_DEVICE")  # `make gpu-check` names one; the CPU is then the reference
os.environ["JAX_PLATFORMS"] = f"{DEVICE},cpu" if DEVICE not in (None, "cpu") else "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "isoflop-test-compile-cache"))
# Tiny models take far longer to compile than to run. With XLA_FLAGS set, even to nothing, XLA optimises as usual.
old_emitters = " --xla_cpu_use_fusion_emitters=false" * version("jax").startswith("0.10.")
quick = f"--xla_backend_optimization_level=0{old_emitters}"
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true" if DEVICE else quick)

# These matter on a GPU too, beside those in tests/devices.
BORROWED = (
    "tests/decoding/test_generation.py::test_cached_beams_score_as_the_uncached_model_does",
    "tests/decoding/test_generation.py::test_greedy_is_the_uncached_argmax_in_any_batch",
    "tests/training/test_pretraining.py::test_a_run_learns_and_logs",
    "tests/training/test_pretraining.py::test_resumed_equals_uninterrupted",
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(BORROWED):
        item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session")
def borrowed():
    return BORROWED


@pytest.fixture(autouse=bool(DEVICE))
def true_float32_references(request):
    """The decoding tests compute their references at JAX's default precision, which on a GPU is below float32."""
    import jax

    with jax.default_matmul_precision("highest" if request.node.nodeid.startswith("tests/decoding") else None):
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A corpus in a tiny language, and a task of each kind that can be learnt from it."""
    folder, generator = tmp_path_factory.mktemp("toy"), random.Random(0)
    words = {
        "DET": ["the", "a", "every"],
        "ADJ": ["good", "fine", "bad", "poor"],
        "NOUN": ["film", "book", "play", "song", "tale"],
        "VERB": ["ends", "starts", "drags", "shines"],
    }

    def sentence():
        return [(generator.choice(choices), tag) for tag, choices in words.items()]

    def text(tagged):
        return " ".join(word for word, _ in tagged)

    def is_kind(tagged):
        return tagged[1][0] in ("good", "fine")

    def write(name, lines):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(lines) + "\n")

    write("corpus.txt", [" ".join(f"{text(sentence()).capitalize()}." for _ in range(12)) + "\n" for _ in range(300)])
    for split, count in (("train", 120), ("dev", 37)):
        rows, others = [sentence() for _ in range(count)], [sentence() for _ in range(count)]
        write(f"tasks/mood/{split}.tsv", ["sentence\tlabel", *(f"{text(row)}\t{int(is_kind(row))}" for row in rows)])
        write(f"tasks/tags/{split}.conll", ["".join(f"{word}\t{tag}\n" for word, tag in row) for row in rows])
        header = "index\tgenre\tfilename\tyear\told_index\tsource1\tsource2\tsentence1\tsentence2\tscore"
        pairs = [
            f"0\t\t\t\t\t\t\t{text(first)}\t{text(second)}\t{2.5 * (is_kind(first) + is_kind(second))}"
            for first, second in zip(rows, others, strict=True)
        ]
        write(f"tasks/STS-B/{split}.tsv", [header, *pairs])
    return folder


@pytest.fixture(scope="session")
def tiny():
    """Settings that make `modern-micro` small enough for tests, which then share its compiled programs."""
    shape = {"layers": 1, "width": 32, "heads": 2, "feed_forward_width": 32, "vocabulary_size": 200, "dropout": 0.1}
    sizes = {"batch": 8, "length": 16, "devices": 1, "optimizer.kind": "adamw"}
    return {f"model.{name}": value for name, value in shape.items()} | sizes
