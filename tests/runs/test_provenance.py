import runpy
import sys
from types import ModuleType

import pytest

from isoflop.runs.provenance import definitions, device_hours

FILES = {
    "study.py": "import json\nfrom helpers import scale\ndef near(): return 1\nclass Own: pass\n"
    "def get_config():\n    import unrelated\n    return 2\n",
    "helpers.py": "def scale():\n    from package.inner import factor\n    return 3  # 4\n",
    "package/__init__.py": "",
    "package/inner.py": "from . import deep\nimport helpers\nfactor = 5\n",
    "package/deep.py": "value = 6\n",
    "unrelated.py": "value = 7\n",
}


def code_in(folder, monkeypatch, old="?"):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, "9"))
    module = ModuleType("own_study")
    module.__file__ = str(folder / "study.py")
    monkeypatch.setitem(sys.modules, "own_study", module)
    return definitions(type("Own", (), {"__module__": "own_study"}))


@pytest.mark.parametrize(("old", "counts"), [*((old, True) for old in "1356"), *((old, False) for old in "247")])
def test_an_objectives_code_includes_its_helpers_and_no_more(tmp_path, monkeypatch, old, counts):
    assert (code_in(tmp_path / "before", monkeypatch) != code_in(tmp_path / "after", monkeypatch, old)) == counts


@pytest.mark.parametrize(("old", "counts"), [("1", True), ("2", True), ("3", True), ("4", False)])
def test_a_notebooks_class_is_known_by_its_constants_and_helpers(tmp_path, old, counts):
    cell = "RATE, width = 1, 4\ndef scale(x): return 2 * RATE\n"
    cell += "class Own:\n    def forward(self): return 3 * scale(self.width)"

    def code(text):
        (tmp_path / "cell.py").write_text(text)
        return definitions(runpy.run_path(str(tmp_path / "cell.py"))["Own"])

    assert (code(cell) != code(cell.replace(old, "9"))) == counts


def test_device_hours_count_each_leg_on_its_own_devices():
    legs = [{"seconds": 0, "devices": 8 * ["cpu"]}, {"seconds": 3600, "devices": 2 * ["cpu"]}]
    assert device_hours(legs, 3 * 3600) == 8 + 2 * 2
