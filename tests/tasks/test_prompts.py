import json
from argparse import ArgumentParser
from collections import Counter

import pytest

from isoflop.cli.task_flags import add_task_flags, task_source
from isoflop.errors import UserError
from isoflop.tasks.scores import score
from isoflop.tasks.sources import as_text, load_task, load_tasks, mixture, task
from isoflop.tasks.task import Split

PASSAGE = "Zürich lies on Lake Zürich."


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text, "utf-8")
    return folder


def both(folder, text, suffix="tsv"):
    return write(folder, **{f"train_{suffix}": text, f"dev_{suffix}": text})


def squad(*answers):
    qas = [{"id": "q", "question": "Which lake?", "answers": list(answers)}]
    return json.dumps({"data": [{"paragraphs": [{"context": PASSAGE, "qas": qas}]}]})


@pytest.fixture
def captions(tmp_path):
    lines = {"en": "A dog.\nA cat.\n", "fr": "Un chien.\r\nUn chat.\r\n\r\n", "de": "Ein Hund.\nEine\tKatze."}
    return write(
        tmp_path / "captions", **{f"{split}_{code}": lines[code] for split in ("train", "val") for code in lines}
    )


@pytest.fixture
def mail(tmp_path):
    return both(tmp_path / "mail", "subject,body,label\nHi,buy {it},spam\nRe,noon?,ham\nFw,lunch,ham\n", "csv")


@pytest.mark.parametrize(
    ("name", "text", "prompt", "answers"),
    [
        ("SST-2", "sentence\tlabel\nA\t1\nB\t0", "sst2 sentence: A", ["positive", "negative"]),
        ("CoLA", "x\t1\t\tA\nx\t0\t*\tB", "cola sentence: A", ["acceptable", "unacceptable"]),
        (
            "MRPC",
            "Quality\t#1 String\t#2 String\n1\tA\tB\n0\tC\tD",
            "mrpc sentence1: A sentence2: B",
            ["equivalent", "not_equivalent"],
        ),
        (
            "MNLI",
            "sentence1\tsentence2\tgold_label\nA\tB\tneutral\nC\tD\tentailment",
            "mnli hypothesis: B premise: A",
            ["neutral", "entailment"],
        ),
        ("STS-B", "sentence1\tsentence2\tscore\nA\tB\t2.57\nC\tD\t5", "stsb sentence1: A sentence2: B", ["2.6", "5.0"]),
    ],
)
def test_glue_as_t5_wrote_it(tmp_path, name, text, prompt, answers):
    loaded = load_task(task(both(tmp_path / name, text), kind="text_to_text"))
    assert (loaded.kind, loaded.train.inputs[0]) == ("text_to_text", (prompt,))
    assert loaded.train.targets == [[answer] for answer in answers]
    assert score(loaded, {"dev": answers}) == pytest.approx(dict.fromkeys(loaded.metrics, 1))
    assert max(score(loaded, {"dev": ["what?", "nan"]}).values()) <= 0
    assert loaded.hash != loaded.original.hash


def test_an_unknown_word_is_wrong_and_case_is_not(mail):
    loaded = as_text(load_task(mail))
    assert loaded.train.inputs[0] == ("classify: buy {it}",)
    assert score(loaded, {"dev": [" Spam", "ham", "eggs"]}) == pytest.approx({"accuracy": 2 / 3, "macro_f1": 5 / 6})


def test_templates_name_any_column_and_each_row_draws_one(mail, tmp_path):
    assert load_task(task(mail, template="{{{Subject}}} {body}?")).train.inputs[0] == ("{Hi} buy {it}?",)
    rows = both(tmp_path / "many", "text,label\n" + "".join(f"t{row},{row % 2}\n" for row in range(400)), "csv")
    loaded = load_task(task(rows, template=["A {text}", "B {text}"]))
    assert loaded.train == loaded.dev["dev"]
    assert 160 < Counter(prompt[0] for (prompt,) in loaded.train.inputs)["A"] < 240


def test_translation(captions):
    loaded = load_task(task(captions, source="English", target="fr"))
    assert loaded.dev["dev"] == Split(
        [("translate English to French: A dog.",), ("translate English to French: A cat.",)],
        [["Un chien."], ["Un chat."]],
    )
    assert loaded.metrics == ("bleu",)
    reverse = load_task(task(captions / "val.de", target="en"), for_training=False)
    assert reverse.dev["dev"].inputs[1] == ("translate German to English: Eine\tKatze.",)
    with pytest.raises(UserError, match=r"languages de, en, fr.* --source"):
        load_task(captions)
    write(captions, train_fr="Un chien.\n")
    with pytest.raises(UserError, match=r"train.en has 2, train.fr has 1 lines"):
        load_task(task(captions, target="fr"))


@pytest.mark.parametrize(
    ("record", "prompt", "references", "metric"),
    [
        ({"source": ["One thing.", "Two."], "target": ["A", "B"]}, "summarize: One thing. Two.", ["A", "B"], "rouge1"),
        ({"article": "Long.", "highlights": "Short."}, "summarize: Long.", ["Short."], "rouge1"),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2", ["3"], "rougeL"),
        ({"instruction": "Greet.", "input": "", "output": "Hi"}, "Greet.", ["Hi"], "rougeL"),
        ({"instruction": "Greet.", "context": "", "response": "Hi", "category": "chat"}, "Greet.", ["Hi"], "rougeL"),
        ({"translation": {"de": "Ja", "en": "Yes"}}, "translate English to German: Yes", ["Ja"], "bleu"),
    ],
)
def test_default_prompts(tmp_path, record, prompt, references, metric):
    loaded = load_task(both(tmp_path / "task", json.dumps(record), "jsonl"))
    assert (loaded.train, loaded.metrics[0]) == (Split([(prompt,)], [references]), metric)


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        (squad({"text": "Zürich", "answer_start": 20}), "json"),
        (squad({"text": "Zürich", "answer_start": 21}), "json"),  # counted in bytes
        (
            json.dumps(
                {"question": "Which lake?", "context": PASSAGE, "answers": {"text": ["Zürich"], "answer_start": [20]}}
            ),
            "jsonl",
        ),
        (f"Context;Question;Answer;answer_start\n{PASSAGE};Which lake?;Zürich;20", "csv"),
    ],
)
def test_questions(tmp_path, text, suffix):
    loaded = load_task(both(tmp_path / "lakes", text, suffix))
    assert (loaded.kind, loaded.train) == ("question_answering", Split([("Which lake?", PASSAGE)], [[(20, "Zürich")]]))
    assert as_text(loaded).train == Split([(f"question: Which lake? context: {PASSAGE}",)], [["Zürich"]])
    assert score(as_text(loaded), {"dev": ["Lake Zürich"]}) == pytest.approx({"f1": 2 / 3, "exact_match": 0})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (squad(), "SQuAD 2.0"),
        (squad({"text": "Geneva", "answer_start": 0}), "not in its passage"),
        (squad().replace("context", "passage"), "not whole SQuAD JSON"),
    ],
)
def test_mistakes_in_questions(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_task(both(tmp_path / "lakes", text, "json"))


def test_a_mixture_from_python_flags_and_a_file(tmp_path, mail, captions):
    loaded = load_task(mixture({mail: 3, task(captions, target="fr"): 1}))
    assert loaded.train.weights == pytest.approx([1 / 4] * 3 + [1 / 8] * 2)
    scores = score(loaded, {"mail": ["spam", "ham", "spam"], "captions-fr": ["", ""]})
    assert scores == pytest.approx(
        {"mean": 1 / 3, "accuracy_mail": 2 / 3, "macro_f1_mail": 2 / 3, "bleu_captions-fr": 0}
    )

    parser = ArgumentParser()
    add_task_flags(parser, training=True)
    flags = parser.parse_args(["--task", f"{mail}:3", "--task", str(captions), "--target", "fr"])
    write(tmp_path, mix_toml='[[task]]\npath = "mail"\nweight = 3\n[[task]]\npath = "captions"\ntarget = "fr"')
    assert {other.hash for other in load_tasks([task_source(flags), tmp_path / "mix.toml"])} == {loaded.hash}
    assert load_task(mixture([mail, task(captions, target="fr")])).hash != loaded.hash


def test_a_file_that_describes_one_task_can_be_recast_as_text(tmp_path, mail):
    write(tmp_path, one_toml='[[task]]\npath = "mail"')
    assert load_task(task(tmp_path / "one.toml", kind="text_to_text")) == load_task(task(mail, kind="text_to_text"))


def test_mistakes_in_mixtures(mail, toy):
    with pytest.raises(UserError, match="above 0"):
        mixture({mail: 0})
    with pytest.raises(UserError, match="tagging task, which has no form as text"):
        load_task(mixture([mail, toy / "tasks/tags"]))


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("folder", "options", "sizes"),
    [
        ("squad", {}, (3547, 10570)),
        ("summarization/scitldr", {}, (1992, 619)),
        ("translation/multi30k", {"source": "en", "target": "de"}, (29000, 1014)),
        ("translation/ntrex", {"source": "en", "target": "fr"}, (1797, 200)),
    ],
)
def test_documented_row_counts(shared_data, folder, options, sizes):
    loaded = load_task(task(shared_data / folder, **options))
    assert (len(loaded.train.inputs), len(loaded.dev["dev"].inputs)) == sizes
