from pathlib import Path


def test_the_tests_that_are_borrowed_for_a_gpu_exist(borrowed):
    for name in borrowed:
        file, function = name.split("::")
        assert f"def {function}(" in (Path(__file__).parents[2] / file).read_text()
