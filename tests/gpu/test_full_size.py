"""The profiles' models at full size, randomly initialised, through the real training and chat code on a CUDA card.

Nothing is downloaded. The measurements go to runs/gpu-*.csv; docs/training.md has the method.
"""

import json
import math
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from card import DEVICE, TINY_MODE, needs_cuda, needs_device
from safetensors.torch import load_file
from tiny_training import FAMILIES, made_up_rows, save_random_model, tiny_study

from contextclaim_nb.encoder_training import EncoderRun
from contextclaim_nb.lib.core.errors import Failure
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.hardware import free_memory
from contextclaim_nb.lib.models.chat import Chat
from contextclaim_nb.lib.models.local_chat import keeping_the_model
from contextclaim_nb.lora_training import DecoderRun

pytestmark = needs_device

SIZE_NAMES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES = {
    "bert": [30522, 768, 3072, 12, 12],
    "roberta": [50265, 1024, 4096, 24, 16],
    "llama3": [128256, 4096, 14336, 32, 32],
    "mistral": [32000, 4096, 14336, 32, 32],
    "granite": [49159, 4096, 12800, 40, 32],
}
TYPICAL = {"claim_words": (15, 75), "context_words": (50, 170)}
LONGEST = {"claim_words": (130, 130), "context_words": (500, 500)}  # every limit on tokens is reached
CUDA_OVERHEAD_GB = 1  # the driver's own memory, which torch does not count
RUNS = Path(__file__).parents[2] / "runs"


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    tables, folder = {}, tmp_path_factory.mktemp("measurements") if TINY_MODE else RUNS

    def add(file, **row):
        tables.setdefault(file, []).append(row | {"device": "CPU" if TINY_MODE else torch.cuda.get_device_name()})
        folder.mkdir(exist_ok=True)
        pd.DataFrame(tables[file]).to_csv(folder / file, index=False)

    return add


def card_gb():
    return math.inf if TINY_MODE else torch.cuda.get_device_properties(0).total_memory / 2**30


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    if card_gb() < (needed := Experiment.open("gpu").profile.gpu_memory):
        pytest.skip(f"needs {needed} GB")
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    sizes = dict(zip(SIZE_NAMES, SIZES[name], strict=True), num_key_value_heads=8)
    save_random_model(name, folder, DEVICE, **({} if TINY_MODE else sizes))
    yield name, folder
    shutil.rmtree(folder)


@pytest.fixture(params=["paper", "gpu"])
def profile(request):
    "Beyond what the profile says that it needs, torch runs out of memory as it would on a smaller card."
    needed = Experiment.open(request.param).profile.gpu_memory
    if card_gb() < needed:
        pytest.skip(f"the {request.param} profile needs {needed} GB")
    if not TINY_MODE:
        torch.cuda.set_per_process_memory_fraction((needed - CUDA_OVERHEAD_GB) / card_gb())
    yield request.param
    free_memory()
    if not TINY_MODE:
        torch.cuda.set_per_process_memory_fraction(1.0)


def reset_peak():
    free_memory()
    if not TINY_MODE:
        torch.cuda.reset_peak_memory_stats()


def peak():
    return 0 if TINY_MODE else round(torch.cuda.max_memory_allocated() / 2**30, 1)


def train(profile, model, context, rows, folder, epochs):
    """The history, and the peak GB of training and then scoring the saved model."""
    name, family = model[0], FAMILIES[model[0]]
    settings = [f"device={DEVICE}", f"{family}.{name}.model={json.dumps(str(model[1]))}"]
    if name == "mistral":  # torch neither counts nor limits the memory of a paged optimiser
        settings.append("decoders.mistral.training.optimizer=adamw_8bit")
    experiment, kind = (
        Experiment.open(profile, out=folder, settings=settings),
        EncoderRun if family == "encoders" else DecoderRun,
    )
    run = kind(name, "ContextClaim" if context else "Baseline", context, 42, rows)
    reset_peak()
    history = run.fit(experiment, folder / "model", epochs=epochs)
    probabilities = run.score(experiment, folder / "model", run.usable("test"))
    assert len(history) == epochs and all(0 <= probability <= 1 for probability in probabilities)
    if family == "decoders":
        weights = load_file(folder / "model" / "adapter_model.safetensors")
        assert all(weight.any() and weight.isfinite().all() for weight in weights.values())  # B starts at zero
    shutil.rmtree(folder / "model")
    return history, peak()


def hub_name(profile, name):
    return getattr(Experiment.open(profile).profile, FAMILIES[name])[name].model


@pytest.mark.parametrize("model", ["llama3", "mistral"], indirect=True)
def test_one_step_of_a_decoder_fits(model, profile, record, tmp_path):
    [epoch], peak_gb = train(profile, model, "mistral", made_up_rows(32, 0, 16, **LONGEST), tmp_path, epochs=1)
    assert len(epoch["losses"]) == 1
    about = {"profile": profile, "model": hub_name(profile, model[0])}
    record("gpu-step.csv", **about, seconds=round(epoch["seconds"], 1), peak_gb=peak_gb)


def timed(call, *arguments):
    started = time.perf_counter()
    replies = call(*arguments, "test")
    blank = Failure("the reply was empty")  # most of a full-size vocabulary has no text in our small tokenizer
    assert all(isinstance(reply, dict) or reply == blank for reply in replies)
    return time.perf_counter() - started


@pytest.mark.parametrize(
    "model, profile, table, held_in",
    [
        ("mistral", "paper", "mistral", "paper"),
        ("mistral", "gpu", "mistral", "gpu"),
        ("granite", "gpu", "granite_8b", "open"),
    ],
    indirect=["model", "profile"],
)
def test_a_chat_model_fits(model, profile, table, held_in, record, tmp_path):
    "`held_in` has the model's settings, and `profile` the card's size."
    settings = [f"device={DEVICE}", f"chat.{table}.model={json.dumps(str(model[1]))}"]
    experiment = Experiment.open(held_in, out=tmp_path, settings=settings)
    chat, size = Chat(experiment, table), experiment.profile.chat[table].batch_size
    words, new_tokens = (20, 4) if TINY_MODE else (1000, 300)
    prompts = list(made_up_rows(3 * size, 0, 0, claim_words=(words, words))["clean"])
    reset_peak()
    with keeping_the_model():
        timed(chat.choose, prompts[:size], "label", ["Yes", "No"], 20)  # loads the model
        reading = timed(chat.choose, prompts[size:], "label", ["Yes", "No"], 20) / 2
        writing = timed(chat.write, prompts[:size], new_tokens) - reading
    about = {"profile": held_in, "model": Experiment.open(held_in).profile.chat[table].model, "batch_size": size}
    speeds = {"prefill": round(size * words / reading), "decode": round(size * new_tokens / writing)}
    record("gpu-chat.csv", **about, **speeds, peak_gb=peak())


@needs_cuda
@pytest.mark.parametrize(
    "run", [EncoderRun("bert", "ContextClaim", "mistral", 42), DecoderRun("mistral", "Baseline", "", 42)]
)
def test_fp16_scales_the_loss_and_learns(run, tmp_path, tmp_path_factory, monkeypatch):
    experiment = tiny_study(tmp_path_factory, tmp_path, [run.entry], "device=cuda", "precision=fp16")
    losses, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or backward(loss))
    changes = {"epochs": 4, "batch_size": 4, "accumulation": 1, "learning_rate": 2e-3}
    history = replace(run, rows=made_up_rows(48, 0, 0)).fit(experiment, tmp_path / "model", **changes)
    assert losses[0] > 1000 and history[-1]["loss"] < history[0]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES, indirect=True)
def test_speed_and_memory(model, profile, record, tmp_path):
    size = 32 if TINY_MODE else 480 if FAMILIES[model[0]] == "encoders" else 64
    for method, context in [("Baseline", ""), ("ContextClaim", "mistral")]:
        history, peak_gb = train(profile, model, context, made_up_rows(size, size // 11, 32, **TYPICAL), tmp_path, 2)
        if context:
            peak_gb = max(peak_gb, train(profile, model, context, made_up_rows(40, 32, 32, **LONGEST), tmp_path, 2)[1])
        about = {"profile": profile, "model": hub_name(profile, model[0]), "input": method}
        speed = round(size / history[1]["seconds"], 1)
        record("gpu-measurements.csv", **about, examples_per_second=speed, peak_gb=peak_gb)
