import json
import random
from dataclasses import replace

import pytest

import isoflop
from isoflop.cli.main import main
from isoflop.models.presets import preset
from isoflop.pretrained import Model
from isoflop.runs.folder import RunFolder

SETTINGS = {"batch": 8, "length": 16, "devices": 1}
NOUNS, ADJECTIVES = ["film", "book", "play", "song", "tale"], ["good", "fine", "bad", "poor"]


@pytest.fixture(scope="module")
def untrained(toy, tmp_path_factory):
    """A model without weights, which fine-tuning then draws from its seed."""
    tokenizer = isoflop.train_tokenizer(
        [toy / "corpus.txt"], "wordpiece", 200, tmp_path_factory.mktemp("tokenizer"), True
    )

    def build(name):
        shape = {"layers": 1, "width": 32, "feed_forward_width": 32, "heads": 2, "head_width": None, "max_length": 64}
        config = replace(preset(name), **shape, vocabulary_size=tokenizer.size)
        return Model(config, {}, tokenizer.framed_for(config.architecture))

    return build


@pytest.fixture(scope="module")
def tuned(untrained, toy, tmp_path_factory):
    """The folder of a run on one of the toy tasks."""
    out = tmp_path_factory.mktemp("tuned")

    def run(task):
        isoflop.finetune(untrained("modern-micro"), toy / "tasks" / task, out / task, SETTINGS)
        return out / task

    return run


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize(("task", "metric"), [("mood", "accuracy"), ("STS-B", "pearson"), ("tags", "accuracy")])
def test_a_task_is_learnt_and_evaluate_repeats_the_runs_scores(tuned, toy, task, metric):
    metrics = RunFolder(tuned(task)).result()["metrics"]
    assert metrics[metric] > 0.9
    assert isoflop.evaluate(tuned(task), toy / "tasks" / task) == metrics


def test_a_classifiers_record_has_the_keys_that_version_1_stored(tuned):
    stored = {"model", "start", "tokenizer", "task", "labels", "batch", "max_rows", "seed", "length", "optimizer"}
    assert RunFolder(tuned("mood")).config().keys() == {*stored, "steps"}


def test_a_cap_on_rows_limits_what_is_read(untrained, toy, tmp_path):
    settings = SETTINGS | {"max_rows": 10, "epochs": 3}
    assert isoflop.finetune(untrained("modern-micro"), toy / "tasks/tags", tmp_path, settings)["steps"] == 3 * 2
    assert RunFolder(tmp_path).metrics()[-1]["tokens"] == 3 * 10 * (4 + 2)


def test_predictions_keep_their_order_and_long_rows_are_counted(tuned, caplog):
    kinds = random.Random(0).choices([True, False], k=30)
    texts = [f"the {'good' if kind else 'bad'} film ends" for kind in kinds]
    found = isoflop.predict(tuned("mood"), [*texts, "a good film " * 9], {"devices": 2})
    assert [each["label"] for each in found[:-1]] == ["positive" if kind else "negative" for kind in kinds]
    assert all(sum(each["probabilities"].values()) == pytest.approx(1) for each in found)
    assert "1 of 31 rows are cut to 16 tokens" in caplog.text


def test_a_loaded_model_cuts_rows_as_its_run_does(tuned):
    texts = ["a good film " * 5 + "a bad film " * 9]
    assert isoflop.predict(isoflop.load(tuned("mood")), texts) == isoflop.predict(tuned("mood"), texts)


def test_the_predict_command_writes_a_file_and_never_overwrites_one(tuned, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("id,text\n7,a bad book drags\n3,every fine song ends\n")
    command = ["predict", str(tuned("mood")), str(tmp_path / "new.csv"), "--out", str(tmp_path / "labels.txt")]
    assert (main(command), main(command)) == (0, 2)
    assert (tmp_path / "labels.txt").read_text() == "negative\npositive\n"
    assert main([*command[:1], str(tuned("tags")), command[2]]) == 0
    assert "DET ADJ NOUN VERB" in capsys.readouterr().out


def test_labels_are_matched_by_name(tuned, toy):
    model = isoflop.load(tuned("mood"))
    right = isoflop.evaluate(model, toy / "tasks/mood")["accuracy"]
    swapped = isoflop.evaluate(replace(model, labels=model.labels[::-1]), toy / "tasks/mood")["accuracy"]
    assert swapped == pytest.approx(1 - right)
    with pytest.raises(isoflop.UserError, match="do not include"):
        isoflop.evaluate(replace(model, labels=("cat", "dog")), toy / "tasks/mood")


def test_a_model_that_does_not_suit_the_task_is_refused(tuned, untrained, toy, tmp_path):
    with pytest.raises(isoflop.UserError, match="needs a tagger, and this model has a classifier"):
        isoflop.evaluate(tuned("mood"), toy / "tasks/tags")
    with pytest.raises(isoflop.UserError, match="no head for a task"):
        isoflop.predict(untrained("modern-micro"), ["a film"])
    with pytest.raises(isoflop.UserError, match="encoder, which cannot write"):
        isoflop.finetune(untrained("modern-micro"), isoflop.task(toy / "tasks/mood", kind="text_to_text"), tmp_path)
    with pytest.raises(isoflop.UserError, match="Row 2"):
        isoflop.predict(tuned("mood"), ["a film", None])


def test_a_runs_own_template_goes_before_glues_prompt(untrained, toy, tmp_path):
    task = isoflop.task(toy / "tasks/mood", template="{sentence} ends")
    result = isoflop.finetune(untrained("llama-tiny"), task, tmp_path, SETTINGS | {"steps": 5, "answer_length": 4})
    for model in (tmp_path, isoflop.load(tmp_path)):
        assert isoflop.evaluate(model, toy / "tasks/mood") == result["metrics"]


@pytest.mark.parametrize("name", ["modern-micro", pytest.param("llama-tiny", marks=pytest.mark.slow)])
def test_large_numbers_are_predicted_in_their_own_units(untrained, tmp_path, name):
    prices = dict(zip(ADJECTIVES, [1000, 2000, 3000, 4000], strict=True))
    rows = [{"text": f"{word} {noun}", "score": price} for word, price in prices.items() for noun in NOUNS]
    file = write_rows(tmp_path / "prices.jsonl", rows)
    isoflop.finetune(untrained(name), isoflop.task(train=file, dev=file, kind="similarity"), tmp_path / "run", SETTINGS)
    found = isoflop.predict(tmp_path / "run", [f"{word} film" for word in prices])
    assert [each["value"] for each in found] == pytest.approx(list(prices.values()), abs=400)


def test_an_answer_is_found_in_whichever_window_holds_it(untrained, tmp_path):
    generator = random.Random(0)

    def row():
        words, answer = generator.choices(NOUNS, k=30), generator.choice(ADJECTIVES)
        words.insert(generator.randrange(31), answer)
        return {"question": "every film", "context": " ".join(words), "answer": answer}

    task = write_rows(tmp_path / "questions.jsonl", [row() for _ in range(200)])
    result = isoflop.finetune(untrained("modern-micro"), task, tmp_path / "run", SETTINGS | {"stride": 2})
    assert result["metrics"]["f1"] > 0.9
    assert result["steps"] == 3 * -(-180 * 4 // 8)  # an epoch has all four windows of each passage
    found, empty = isoflop.predict(tmp_path / "run", [("every film", "book " * 40 + "Poor tale"), ("every film", "")])
    assert (found["answer"], found["start"], empty["answer"]) == ("Poor", 200, "")


@pytest.mark.parametrize("name", [pytest.param("t5-tiny", marks=pytest.mark.slow), "llama-tiny"])
def test_a_mixture_teaches_each_instruction_and_generate_follows_it(untrained, tmp_path, name):
    generator, parts = random.Random(0), {}
    pairs = [(generator.choice(ADJECTIVES), generator.choice(NOUNS)) for _ in range(120)]
    for part, template, answer in (
        ("nouns", "every {text} ends", "{1} shines"),
        ("adjectives", "a {text} drags", "{0}"),
    ):
        rows = [{"text": " ".join(pair), "answer": answer.format(*pair)} for pair in pairs]
        file = write_rows(tmp_path / f"{part}.jsonl", rows)
        parts[isoflop.task(train=file, dev=file, label="answer", kind="text_to_text", template=template)] = 1
    settings = SETTINGS | {"steps": 400, "max_dev_rows": 8}
    metrics = isoflop.finetune(untrained(name), isoflop.mixture(parts), tmp_path / "run", settings)["metrics"]
    assert metrics["answer_loss"] < 0.1 and metrics["mean"] > 0.9
    assert isoflop.evaluate(tmp_path / "run", isoflop.mixture(parts), {"max_dev_rows": 8}) == metrics
    prompts = ["every good book ends", "a good book drags"] * 8
    assert [each.text for each in isoflop.generate(isoflop.load(tmp_path / "run"), prompts)[:2]] == [
        "book shines",
        "good",
    ]
