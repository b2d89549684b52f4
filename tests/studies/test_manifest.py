import pytest

from isoflop.errors import UserError
from isoflop.files import write_json
from isoflop.studies.manifest import Cell, Finetune, Manifest, TaskEntry, format_flops, read_manifest, write_manifest


def test_a_manifest_reads_back_equal(tmp_path):
    cell = Cell("mlm", 1e13, 9.99e12, 0, 10, "abc", "mlm-0", (Finetune("pos", 1, "mlm-0/pos-1"),))
    manifest = Manifest("démo", "matmul", (TaskEntry("pos", "accuracy", "def"),), (cell,))
    write_manifest(tmp_path, manifest)
    assert read_manifest(tmp_path) == manifest


def test_a_manifest_of_the_first_release_is_read(tmp_path):
    cell = {"arm": "mlm", "budget": 1e13, "flops": 1e13, "seed": 2, "steps": 9, "corpus": "a", "folder": "runs/b"}
    cells = [cell | {"finetunes": []}]
    write_json(tmp_path / "study.json", {"name": "old", "convention": "matmul", "tasks": [], "cells": cells})
    cells = read_manifest(tmp_path).all_cells()
    assert [(each.label, each.folder) for each in cells] == [("mlm 1e13 seed 2", "runs/b")]


def test_a_missing_or_damaged_manifest_is_the_users_error(tmp_path):
    with pytest.raises(UserError, match="not a study"):
        read_manifest(tmp_path)
    write_json(tmp_path / "study.json", {"name": "demo"})
    with pytest.raises(UserError, match="damaged"):
        read_manifest(tmp_path)


def test_flops_are_written_as_on_the_command_line():
    assert [format_flops(flops) for flops in (0, 1e9, 1e10, 6.428e19)] == ["0", "1e9", "1e10", "6.43e19"]
