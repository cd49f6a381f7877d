"""Answer tokens, long prompts, the loss and the keys of the LoRA runs."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from tiny_training import TINY, made_up_rows, run_cells, steps, tiny_study, tokenizer_for
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from contextclaim_nb.lib.core.errors import InputError
from contextclaim_nb.lib.core.files import read_json
from contextclaim_nb.lib.core.hardware import Hardware
from contextclaim_nb.lib.core.offline import import_bitsandbytes
from contextclaim_nb.lib.training.trainer import run_trainer
from contextclaim_nb.lora_training import (
    DecoderClassifier,
    DecoderRun,
    add_lora,
    answer_tokens,
    decoder_trainer,
    fit_prompt,
    load_base,
    load_decoder,
    optimizer_name,
    tokenize,
)

BASELINE = DecoderRun("llama3", "Baseline", "", 42)
FUSION = DecoderRun("llama3", "ContextClaim", "mistral", 42)
CPU = Hardware("cpu", torch.float32)


@pytest.fixture
def llama(tmp_path, tmp_path_factory):
    def experiment(*training, settings=()):
        changes = [f"decoders.llama3.training.{change}" for change in ("epochs=1", "warmup=0", "rank=4", *training)]
        return tiny_study(tmp_path_factory, tmp_path, ["llama3"], *changes, *settings)

    return experiment


@pytest.mark.parametrize(
    ("name", "pieces"), [("llama3", ["No", "Yes"]), ("mistral", ["▁No", "▁Yes"]), ("smol", ["No", "Yes"])]
)
def test_the_answer_tokens_are_those_that_the_template_writes(name, pieces):
    real = name == "smol"
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct") if real else tokenizer_for(name)
    lead_in, no_and_yes = answer_tokens(tokenizer)
    assert lead_in == [] and tokenizer.convert_ids_to_tokens(no_and_yes) == pieces


def test_a_model_without_a_chat_template_is_refused():
    with pytest.raises(InputError, match="no chat template"):
        answer_tokens(tokenizer_for("bert"))


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_a_long_prompt_loses_context_then_claim_and_never_its_instructions(name):
    tokenizer, template = tokenizer_for(name), "Read: {{ claim }} | {{ context }} | Answer Yes or No."
    texts = {"context": " year" * 40, "claim": " rose" * 40}
    whole = fit_prompt(tokenizer, template, texts, 500)
    for limit in range(len(whole) - 75, len(whole) + 2, 4):
        ids = fit_prompt(tokenizer, template, texts, limit)
        text = tokenizer.decode(ids)
        assert min(limit, len(whole)) - 3 <= len(ids) <= limit
        assert "Read:" in text and "| Answer Yes or No." in text and ids[-3:] == whole[-3:]
        assert text.count("rose") == 40 or "year" not in text
    with pytest.raises(InputError, match="max_tokens is 5"):
        fit_prompt(tokenizer, template, texts, 5)


def trainer_for(experiment, hardware, rows, folder):
    entry = experiment.profile.decoders["llama3"]
    model, tokenizer = load_base(experiment.checkpoint(entry.model), hardware, entry.training)
    model = add_lora(model, entry.training)
    decoder = DecoderClassifier(model, tokenizer, "Baseline", "Well: {{ claim }}?", entry.training, hardware)
    return decoder, decoder_trainer(decoder, rows, 0, folder)


def test_gradients_pass_through_4_bit_weights_as_they_do_without_our_speed_ups(llama, monkeypatch):
    experiment = llama()
    entry, tokens, gradients = experiment.profile.decoders["llama3"], torch.tensor([[5, 6, 7, 8]]), []
    import_bitsandbytes()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # such a CPU would repack them
    for accel in (False, True):
        model, _ = load_base(experiment.checkpoint(entry.model), replace(CPU, accel=accel), entry.training)
        embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
        model(inputs_embeds=embedded, labels=tokens).loss.backward()
        gradients.append(embedded.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("llama", {}), ("mistral", {"sliding_window": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
    ids=["full attention", "sliding window", "convolution"],
)
@pytest.mark.parametrize("accel", [False, True])
def test_a_batch_gives_the_loss_of_its_prompts_taken_one_by_one(accel, kind, shape, llama, tmp_path):
    tokenizer, folder, rows = tokenizer_for("llama3"), tmp_path / kind, made_up_rows(5, 0, 0)
    sizes = TINY | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **shape)).eval()
    stock.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    experiment = llama("quantize=false", 'target_modules=["q_proj"]', settings=[f"decoders.llama3.model={folder}"])
    decoder, trainer = trainer_for(experiment, replace(CPU, accel=accel), rows, tmp_path)
    assert ("compute_loss" in vars(trainer)) == accel
    prompts, no_and_yes = tokenize(decoder, rows)
    logits = torch.stack([stock(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
    alone = torch.nn.functional.cross_entropy(logits, torch.tensor(no_and_yes)[rows["gold"].tolist()])
    assert run_trainer(trainer)[0]["loss"] == pytest.approx(alone.item(), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_the_trainers_and_lora_stays_in_fp32(dtype, llama, tmp_path):
    _, trainer = trainer_for(llama(), Hardware("cpu", dtype), made_up_rows(2, 0, 0), tmp_path)
    assert (trainer.args.bf16, trainer.args.fp16) == (dtype == torch.bfloat16, dtype == torch.float16)
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}


@pytest.mark.parametrize("wanted", ["adamw_8bit", "paged_adamw_8bit"])
def test_mps_gets_an_optimiser_that_it_has(wanted):
    with pytest.warns(UserWarning, match="does not run on MPS"):
        assert optimizer_name(wanted, "mps") == optimizer_name("adamw", "mps") == "adamw_torch_fused"
    assert optimizer_name(wanted, "cuda") == wanted


def test_accumulation_and_checkpointing_do_not_change_what_is_learnt(llama, tmp_path):
    learnt = []
    for number, changes in enumerate(
        [("batch_size=6", "accumulation=1"), ("batch_size=2", "accumulation=3", "gradient_checkpointing=true")]
    ):
        experiment, folder = llama("dropout=0", "learning_rate=1e-3", *changes), tmp_path / str(number)
        folder.mkdir()
        # The last step has 3 rows, in batches of 2 and 1.
        history = DecoderRun("llama3", "Baseline", "", 42, made_up_rows(9)).fit(experiment, folder)
        learnt.append((history[0]["loss"], load_file(folder / "adapter_model.safetensors")))
    torch.testing.assert_close(*learnt, atol=1e-4, rtol=1e-4)


def test_training_learns_from_the_context_and_keeps_rows_that_are_too_long(llama, tmp_path):
    (tmp_path / "short.jinja").write_text("{{ claim }}: {{ context }}?")
    training = ["epochs=6", "learning_rate=1e-2", "batch_size=4", "accumulation=1", "max_tokens=40"]
    experiment = llama(*training, settings=[f"prompts.contextclaim={tmp_path / 'short.jinja'}"])
    rows = made_up_rows(32, context_words=(50, 60)).assign(clean="rose")
    predictions = run_cells(experiment, [FUSION], rows)
    assert (predictions["label"] == predictions["gold"]).all()

    (folder,) = steps(experiment, "decoder")
    classifier = load_decoder(folder, CPU)
    prompts, _ = tokenize(classifier, rows)
    assert len(prompts) == len(rows) and max(map(len, prompts)) <= 40
    contexts = ["", "year", "love " * 9]
    alone = [classifier.probabilities(["rose"], [context])[0] for context in contexts]
    assert classifier.probabilities(["rose"] * 3, contexts) == pytest.approx(alone, abs=1e-4)
    stock = load_decoder(folder, replace(CPU, accel=False))
    assert stock.probabilities(["rose"] * 3, contexts) == pytest.approx(alone, abs=1e-4)


def test_a_change_recomputes_only_what_depends_on_it(llama, tmp_path):
    def trained(experiment, rows):
        before = steps(experiment, "decoder")
        run_cells(experiment, [BASELINE, FUSION], rows)
        return {read_json(folder / "classifier.json")["method"] for folder in steps(experiment, "decoder") - before}

    (tmp_path / "mine.jinja").write_text("Checkable? {{ claim }} ({{ context }})")
    assert trained(llama(), made_up_rows(4)) == {"Baseline", "ContextClaim"}
    assert trained(llama("gradient_checkpointing=true"), made_up_rows(4, dev=2, test=3)) == set()
    assert trained(llama(settings=[f"prompts.contextclaim={tmp_path / 'mine.jinja'}"]), made_up_rows(4)) == {
        "ContextClaim"
    }


def test_a_misspelt_target_module_is_refused_even_beside_a_right_one(llama):
    with pytest.raises(InputError, match=r"(?s)no layer value.*v_proj"):
        run_cells(llama('target_modules=["q_proj", "value"]'), [BASELINE], made_up_rows(4))
