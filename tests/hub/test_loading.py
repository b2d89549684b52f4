"""What `load` remembers, and what a continued run takes from the model that it starts from."""

import shutil
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest

from isoflop.decoding.weights import place
from isoflop.errors import UserError
from isoflop.hub.writing import export
from isoflop.objectives.distillation import Distillation
from isoflop.objectives.rtd import ReplacedTokenDetection
from isoflop.settings import to_record
from isoflop.training import loading
from isoflop.training.loading import carried_over, load, objective_defaults, transfer


@pytest.fixture(scope="module")
def bert(small_model):
    return small_model("bert-base", ["vocabulary_head", "pooler", "pair_head"])


def words(model):
    return model.parameters["backbone"]["embeddings"]["words"]


def test_a_folder_is_read_again_only_if_it_changes(bert, tmp_path):
    folder = export(bert, tmp_path / "out")
    first = load(folder)
    assert words(load(folder)) is words(first)
    shutil.rmtree(folder)
    export(replace(bert, config=replace(bert.config, dropout=0.25)), folder)
    assert load(folder).config.dropout == 0.25


def test_decoding_on_a_cpu_reads_imported_weights_in_place(small_model, tmp_path):
    model = load(export(small_model("llama-135m", ["vocabulary_head"]), tmp_path / "out"))
    stacked, placed = (
        tree["backbone"]["decoder"]["blocks"]["feed_forward"]["up"]["kernel"]
        for tree in (model.parameters, place(model, "float32"))
    )
    assert [layer.unsafe_buffer_pointer() for layer in placed] == [layer.ctypes.data for layer in stacked]


def test_one_caller_cannot_change_another_s_model(bert, tmp_path):
    folder = export(bert, tmp_path / "out")
    del load(folder).parameters["pooler"]["dense"]
    assert "dense" in load(folder).parameters["pooler"]
    with pytest.raises(ValueError, match="read-only"):
        words(load(folder))[0] = 0


def test_few_models_are_held_and_no_large_one(bert, tmp_path, monkeypatch):
    tables = [weakref.ref(words(load(export(bert, tmp_path / name)))) for name in "abc"]
    assert [table() is not None for table in tables] == [False, True, True]
    monkeypatch.setattr(loading, "CACHED_BYTES", 1000)
    table = weakref.ref(words(load(tmp_path / "a")))
    assert table() is None


def test_only_a_run_needs_orbax():
    program = "import sys, isoflop; isoflop.load; sys.exit('orbax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_pooler_is_carried_over_and_no_stale_head(bert):
    assert carried_over(bert, bert.config).keys() == {"pooler", "pair_head"}
    assert carried_over(None, bert.config) == carried_over(bert, replace(bert.config, pooler="transform")) == {}


def test_the_same_objective_keeps_its_settings(bert):
    detection = ReplacedTokenDetection(generator_width=0.5, sharing="none")
    start = replace(bert, objective=to_record(detection) | {"name": "ReplacedTokenDetection", "code": None})
    assert ReplacedTokenDetection(**objective_defaults(start, "rtd")) == detection
    assert objective_defaults(start, "mlm") == objective_defaults(bert, "rtd") == {}
    taught = Distillation(teacher="a hash", temperature=3, teacher_model=bert.config)
    start = replace(bert, objective=to_record(taught) | {"name": "Distillation"})
    assert Distillation(**objective_defaults(start, "distillation")) == Distillation(temperature=3)


def test_says_that_a_tagger_has_lost_its_decoder(small_model):
    with pytest.raises(UserError, match="without its decoder"):
        transfer(small_model("t5-tiny", ["tagger"]).parameters, small_model("t5-tiny").parameters)
