"""The fast paths give what transformers' own, plainer ones give."""

import json
import weakref
from copy import copy
from itertools import count
from random import Random

import pytest
import torch
from tiny_training import TINY, tiny_model, tokenizer_for
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

from contextclaim_nb.data import load_claims
from contextclaim_nb.lib.core import store
from contextclaim_nb.lib.core.errors import Failure, InputError
from contextclaim_nb.lib.core.hardware import Hardware
from contextclaim_nb.lib.core.hub import Checkpoint
from contextclaim_nb.lib.core.record import write_record
from contextclaim_nb.lib.core.settings.chat import ChatSettings
from contextclaim_nb.lib.core.settings.training import DecoderTraining
from contextclaim_nb.lib.models import loading, local_chat
from contextclaim_nb.lib.models.causal import chat_text, generate, prefill
from contextclaim_nb.lib.models.chat import Chat
from contextclaim_nb.lora_training import load_base
from contextclaim_nb.ner import entity_schema, tagged_spans
from contextclaim_nb.summarization import nli_scores


def test_tagging_agrees_with_the_stock_pipeline(open_experiment):
    experiment, texts = open_experiment("precision=fp32"), [*load_claims("sample_posts")["clean"][:16], ""]
    stock = pipeline("ner", experiment.profile.ner.model, aggregation_strategy="first", device="cpu")
    expected = [[[e["start"], e["end"], e["entity_group"]] for e in stock(text)] if text else [] for text in texts]
    assert any(expected)
    assert tagged_spans(experiment, texts) == expected


def test_a_text_longer_than_the_window_is_tagged_to_its_end(open_experiment):
    text = "It rained all day. " * 110 + "Then we flew to Paris."
    [spans] = tagged_spans(open_experiment(), [text])
    assert [text[start:end] for start, end, _ in spans] == ["Paris"]


def test_batched_replies_are_those_of_stock_generation(open_experiment):
    experiment = open_experiment("precision=fp32")
    prompts = ["Name the capital of France.", "Name the largest planet in the solar system, in one word."]
    stock = pipeline("text-generation", experiment.profile.chat["small"].model, dtype="float32", device="cpu")
    chats = [stock([{"role": "user", "content": prompt}], max_new_tokens=8, do_sample=False) for prompt in prompts]
    expected = [chat[0]["generated_text"][-1]["content"].strip() for chat in chats]
    assert [reply["text"] for reply in Chat(experiment, "small").write(prompts, 8, "test")] == expected


def test_cut_off_json_and_overlong_prompts_are_failures(open_experiment):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    replies = Chat(open_experiment(), "small").fill(["Name a city.", "word " * 9000], [schema] * 2, 2, "test")
    assert replies == [Failure("the JSON was cut off"), Failure("the prompt is longer than the model's window")]


def test_a_model_of_the_wrong_kind_is_named(open_experiment):
    with pytest.raises(InputError, match="all-MiniLM-L6-v2"):
        Chat(open_experiment("chat.small.model=sentence-transformers/all-MiniLM-L6-v2"), "small").write(
            ["Hello"], 2, "test"
        )


@pytest.mark.parametrize("seed", range(3))
def test_prompts_read_in_groups_and_ending_early_get_their_own_replies(seed, tmp_path_factory):
    model, chance = (
        AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path_factory, "llama3"), dtype="float32"),
        Random(seed),
    )
    prompts = [[5, 6, 7, *chance.choices(range(10, 500), k=chance.randint(1, 300))] for _ in range(9)]
    stops = set(range(10, 200))  # so that replies end at different steps
    for at, tokens, cut in generate(model, prompts, stops, max_tokens=10, batch_size=8):
        stock = model.generate(
            torch.tensor([prompts[at]]), max_new_tokens=10, do_sample=False, eos_token_id=list(stops)
        )
        assert tokens == stock[0, len(prompts[at]) : None if cut else -1].tolist()


@pytest.mark.parametrize("shared", [[], [5, 6, 7]])
def test_one_batch_of_keys_and_values_is_held_at_a_time(shared, tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path_factory, "llama3"), dtype="float32")
    earlier, still_held = [], []
    model.register_forward_pre_hook(lambda *_: still_held.extend(keys() is not None for keys in earlier))
    for _, batch, _ in prefill(model, [[*shared, token, 9] for token in range(10, 16)], 2):
        earlier.append(weakref.ref(batch.cache.layers[0].keys))
    assert still_held == [False] * 3


@pytest.mark.parametrize("int8", ["false", "true"])
def test_the_fastest_precision_stays_near_fp32(open_experiment, int8):
    prompts = [f"Is this a fact? {text} Reply in JSON." for text in load_claims("sample_posts")["clean"][:3]]
    fast, exact = (
        [
            reply["probabilities"][0]
            for reply in Chat(experiment, "small").choose(prompts, "fact", ["Yes", "No"], 5, "test")
        ]
        for experiment in (open_experiment(f"chat.small.int8={int8}"), open_experiment("precision=fp32"))
    )
    assert fast == pytest.approx(exact, abs=0.15 if int8 == "true" else 0.06)


def test_replies_stored_without_the_int8_setting_keep_their_keys(open_experiment):
    assert set(Chat(open_experiment(), "small").identity) == {"model", "revision", "precision", "quantize"}
    assert Chat(open_experiment("chat.small.int8=true"), "small").identity["int8"]


CHATS = ["Rents rose 9% in a year.", "What a lovely day, and what a lovely week it has been!", "Cases fell."]


def tiny_chat(tmp_path, kind, **sizes):
    tokenizer = tokenizer_for("llama3")
    sizes = (
        TINY
        | {"vocab_size": len(tokenizer), "initializer_range": 0.1, "num_key_value_heads": 1, "pad_token_id": None}
        | sizes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path / kind)
    tokenizer.save_pretrained(tmp_path / kind)
    return tmp_path / kind


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("use", ["chat", "lora"])
def test_a_frozen_output_layer_is_not_repeated_for_each_row(tmp_path, use, rows):
    checkpoint = Checkpoint(str(tiny_chat(tmp_path, "granite", hidden_size=64)), "")
    hardware = Hardware("cpu", torch.float32, int8=True)
    if use == "chat":
        model, _ = local_chat.load_chat_model(checkpoint, hardware, ChatSettings(model=checkpoint.path, int8=True))
    else:
        model, _ = load_base(checkpoint, hardware, DecoderTraining(quantize=False))
    with torch.inference_mode(), torch.profiler.profile(record_shapes=True) as seen:
        model.requires_grad_(False)(torch.ones(rows, 5, dtype=torch.long), logits_to_keep=1)
    products = [event for event in seen.events() if event.name in ("aten::mm", "aten::bmm")]
    # In bf16, bmm would copy the weights once for each row.
    assert [event.name for event in products if event.input_shapes[1][-1] == model.config.vocab_size] == ["aten::mm"]


def three_tasks(experiment, model):
    chat, schema = Chat(experiment, model), entity_schema(1, ["Rents", "Cases"])
    odds = [reply["log_odds"] for reply in chat.choose(CHATS, "label", ["Yes", "No"], 5, "test")]
    return odds, chat.write(CHATS, 4, "test"), chat.fill(CHATS, [schema] * 3, 80, "test")


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("granite", {"logits_scaling": 8.0}),
        ("gemma2", {"sliding_window": 4, "head_dim": 32}),
        ("gpt2", {}),
        ("mamba", {}),
    ],
)
def test_any_causal_model_replies_the_same_with_and_without_accel(open_experiment, tmp_path, kind, sizes):
    model = tiny_chat(tmp_path, kind, **sizes)
    fast, stock = (
        three_tasks(open_experiment("precision=fp32", f"accel={on}", out=on), model) for on in ("true", "false")
    )
    assert fast[0] == pytest.approx(stock[0], abs=1e-3) and len(set(stock[0])) == 3
    assert fast[1:] == stock[1:] and all("value" in reply for reply in stock[2])


def test_a_missing_operation_costs_one_warning_and_no_result(open_experiment, tmp_path, monkeypatch):
    model = tiny_chat(tmp_path, "granite")
    expected = three_tasks(open_experiment("precision=fp32", "accel=false", out="stock"), model)
    monkeypatch.setattr(loading, "pack_linears", lambda network: setattr(network.layers[0].mlp, "up_proj", None))
    with pytest.warns(UserWarning, match="without the speed-up for linear layers"):
        assert three_tasks(open_experiment("precision=fp32"), model)[1:] == expected[1:]


def test_an_encoder_decoder_writes_and_chooses(open_experiment):
    chat = Chat(open_experiment(), "google/flan-t5-small")
    assert chat.write(["Translate to German: Thank you."], 8, "test")[0]["text"].startswith(("Dank", "Vielen"))
    reviews = [
        f"Review: {review} Is it positive or negative?" for review in ("I loved it.", "A terrible, boring film.")
    ]
    assert [reply["choice"] for reply in chat.choose(reviews, "x", ["positive", "negative"], 5, "test")] == [
        "positive",
        "negative",
    ]
    with pytest.raises(InputError, match="cannot write JSON"):
        chat.fill(["Name a city."], [entity_schema(1)], 9, "test")


@pytest.mark.parametrize("entities", [[], [{"name": "Rents", "type": "CLAIM_OBJECT"}]], ids=["none", "one"])
def test_the_schema_lets_a_model_write_its_usual_tokens(entities):
    # Small models name an entity in every text. That must be their choice, and not the guide's.
    tokenizer = tokenizer_for("llama3")
    guide = local_chat.schema_guides(tokenizer, len(tokenizer), [entity_schema(3, ["Rents", "Cases"])])(0)
    wanted = tokenizer.encode(json.dumps({"entities": entities}), add_special_tokens=False)
    logits = torch.nn.functional.one_hot(torch.tensor(wanted), len(tokenizer)).float()
    assert [guide.best(row) for row in logits] == wanted and guide.finished()


def test_no_prompt_depends_on_the_clock():
    tokenizer = copy(tokenizer_for("llama3"))
    tokenizer.chat_template = "{{ strftime_now('%B %d, %Y') }} {{ date_string }}"
    assert chat_text(tokenizer, [{"role": "user", "content": "Well?"}]) == "July 26, 2024 26 Jul 2024"


@pytest.mark.parametrize("accel", ["true", "false"])
def test_stopped_calls_resume_to_the_numbers_of_unbroken_ones(open_experiment, tmp_path, monkeypatch, accel):
    chat, write = {"model": str(tiny_chat(tmp_path, "llama")), "batch_size": 4}, store.write_json
    prompts = [f"Is this a fact? {text}" for text in load_claims("sample_posts")["clean"][:10]]

    def ask(out):
        return Chat(open_experiment("precision=bf16", f"accel={accel}", out=out), chat).choose(
            prompts, "x", ["Yes", "No"], 5, ""
        )

    def write_and_stop(path, value):
        write(path, value)
        if "calls" in path.parts and next(written) % 3 == 0:
            raise KeyboardInterrupt

    unbroken, written = ask("unbroken"), count(1)
    monkeypatch.setattr(store, "write_json", write_and_stop)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            ask("stopped")
    assert ask("stopped") == unbroken


def test_an_empty_store_fills_from_a_record_without_the_model(open_experiment, tmp_path, monkeypatch):
    model, first = tiny_chat(tmp_path, "llama"), open_experiment(out="first")
    expected = three_tasks(first, model)
    assert write_record(first.store, tmp_path / "record") == 9
    assert not any("Rents" in path.read_text() for path in (tmp_path / "record").iterdir())
    second = open_experiment(f"record={tmp_path / 'record'}", out="second")
    with monkeypatch.context() as patch:
        patch.delattr(local_chat, "load_chat_model")
        assert three_tasks(second, model) == expected
    assert Chat(second, model).write([*CHATS, "A new prompt."], 4, "test")[:3] == expected[1]


def test_a_kept_model_is_loaded_once_even_in_nested_blocks(open_experiment, tmp_path, monkeypatch):
    chat = Chat(open_experiment(), tiny_chat(tmp_path, "llama"))
    with local_chat.keeping_the_model():
        chat.choose(CHATS[:1], "label", ["Yes", "No"], 5, "test")
        monkeypatch.delattr(local_chat, "load_chat_model")
        with local_chat.keeping_the_model():
            assert all("choice" in reply for reply in chat.choose(CHATS[1:], "label", ["Yes", "No"], 5, "test"))


def test_nli_scores_are_named_by_the_models_own_labels(open_experiment):
    scores = nli_scores(
        open_experiment(), ["The red bridge opened in 1998."] * 2, ["The bridge is red.", "The bridge never opened."]
    )
    assert scores.idxmax(axis=1).tolist() == ["entailment", "contradiction"]
