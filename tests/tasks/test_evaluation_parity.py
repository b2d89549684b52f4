"""Published checkpoints give what they give in Transformers."""

import pytest

import isoflop
from isoflop.tasks.task import Split

pytestmark = [pytest.mark.peer, pytest.mark.hub]

PASSAGE = (
    "The mill at Harrow Bend was built in 1794 by Edith Marlowe. It ground oats until a flood broke its wheel. "
    "For sixty years the roof stood open, and owls nested in the beams. The town of Kestwick bought the ruin for "
    "900 pounds, and a Danish carpenter named Søren Holm repaired it. Today it houses a library of sea charts."
)
QUESTIONS = ["Who built the mill?", "What did the ruin cost?", "Who repaired it?", "What does it house today?"]


@pytest.mark.parametrize(("length", "stride"), [(384, 128), (48, 12)])
def test_spans_are_those_of_transformers(length, stride):
    from benchmarks.peer_scores import SQUAD, answers

    pairs = [(question, PASSAGE) for question in QUESTIONS]
    found = isoflop.predict(SQUAD, pairs, {"length": length, "stride": stride})
    assert [each["answer"] for each in found] == answers(SQUAD, pairs, length, stride)
    assert all(PASSAGE.startswith(each["answer"], each["start"]) for each in found)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M"])
def test_the_answer_loss_is_that_of_transformers(name):
    import torch
    import transformers

    from isoflop.tasks.encoding import Reading
    from isoflop.tasks.kinds import Predictor
    from isoflop.training.devices import Execution

    rows = {"translate English to German: The mill is old.": "Die Mühle ist alt.", "Say yes:": "yes"}
    predictor = Predictor(isoflop.load(name), "text_to_text", Reading(64, 16), Execution("float32", devices=1))
    examples = predictor.encode(Split([(prompt,) for prompt in rows], [[answer] for answer in rows.values()]))
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    peer, tokenizer = kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)
    for (prompt, answer), example, losses in zip(rows.items(), examples, predictor.outputs(examples), strict=True):
        ids, labels = tokenizer(prompt)["input_ids"], tokenizer(answer)["input_ids"]
        if "t5" not in name:
            whole = [*tokenizer(f"{prompt} {answer}")["input_ids"], tokenizer.eos_token_id]
            ids, labels = whole, [-100] * len(ids) + whole[len(ids) :]
        expected = peer(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        assert losses[: example.answer_length].mean() == pytest.approx(expected, abs=1e-4)


@pytest.mark.shared_data
def test_the_published_sentiment_model_gets_794_of_872(shared_data):
    scores = isoflop.evaluate("distilbert/distilbert-base-uncased-finetuned-sst-2-english", shared_data / "glue/SST-2")
    assert round(872 * scores["accuracy"]) == 794
