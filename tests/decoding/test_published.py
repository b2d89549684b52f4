"""Published models write what they write in Transformers, token for token."""

import itertools

import pytest

import isoflop

pytestmark = [pytest.mark.hub, pytest.mark.peer]

NEW_TOKENS = 12
SUBJECTS = ["The cat", "My brother", "An old engineer from Zürich", "Nobody", "The teacher, who isn't young,"]
DEEDS = ["sleeps.", "bought 3 apples", "walked to the station in the rain and", "said that", "can't find the"]
SENTENCES = [f"{subject} {deed}" for subject, deed in itertools.product(SUBJECTS, DEEDS)]
TASKS = {
    "google-t5/t5-small": ("translate English to German: ", "summarize: "),
    "google/flan-t5-small": ("Translate to French: ", "What happens next? "),
    "HuggingFaceTB/SmolLM2-135M": ("", "Yesterday I read a story.\n\n"),
}


def load_peer(name):
    transformers = pytest.importorskip("transformers")
    is_t5 = "t5" in name
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right" if is_t5 else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(name, dtype="float32").eval(), tokenizer


@pytest.fixture(scope="module", params=TASKS)
def pair(request):
    return request.param, isoflop.load(request.param), *load_peer(request.param)


@pytest.mark.parametrize("beams", [1, 3])
def test_fifty_prompts_batched_and_singly(pair, beams, new_ids):
    name, model, peer, tokenizer = pair
    prompts = [task + sentence for task in TASKS[name] for sentence in SENTENCES]
    assert len(set(prompts)) == 50
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    expected = new_ids(peer, inputs, max_new_tokens=NEW_TOKENS, num_beams=beams)
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    for batch in (25, 1):
        written = isoflop.generate(
            model, prompts, max_new_tokens=NEW_TOKENS, batch=batch, beams=beams if beams > 1 else None
        )
        assert [each.ids for each in written] == expected
        assert [each.text for each in written] == texts


def test_t5_translates():
    [written] = isoflop.generate(
        isoflop.load("google-t5/t5-small"), "translate English to French: The book is on the table"
    )
    assert (written.text, written.ended) == ("Le livre est sur la table", True)


def test_an_instruct_model_answers_in_its_chat_template(new_ids):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    peer, tokenizer = load_peer(name)
    turn = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    model = isoflop.load(name)
    assert model.tokenizer.prompt_ids(question) == inputs["input_ids"][0].tolist()
    [written] = isoflop.generate(model, question, max_new_tokens=NEW_TOKENS)
    assert [written.ids] == new_ids(peer, inputs, max_new_tokens=NEW_TOKENS)
    assert written.ended and "Paris" in written.text
