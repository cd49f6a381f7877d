"""Randomly initialised models of the paper's four architectures, and rows to train them on.

The tokenizers are trained here, on the bundled sample. They and the chat templates have the shape of the real ones.
"""

import gc
import json
import random
from dataclasses import replace
from functools import cache

import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from contextclaim_nb.detector_data import detector_rows
from contextclaim_nb.detector_training import trained_adapter, write_detector
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.files import shipped
from contextclaim_nb.lib.training.grid import run_grid

# Llama 3 starts an answer straight after a blank line.
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\\n\\n' ~ turn.content | trim ~ '<|eot_id|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
# Mistral has no generation prompt, insists on alternating turns, and puts a space before an answer.
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Turns must alternate') }}{% endif %}"
    "{{ ' [INST] ' ~ turn.content ~ ' [/INST]' if turn.role == 'user' else ' ' ~ turn.content ~ eos_token }}"
    "{% endfor %}"
)
BERT_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
ROBERTA_TOKENS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
SPECIAL_TOKENS = {  # neither decoder has a padding token
    "bert": BERT_TOKENS,
    "roberta": ROBERTA_TOKENS,
    "llama3": {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
    "mistral": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}
FAMILIES = {"bert": "encoders", "roberta": "encoders", "llama3": "decoders", "mistral": "decoders"}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
YES_WORDS = ["rose", "fell", "percent", "million", "year", "voted", "opened", "cases"]
NO_WORDS = ["lovely", "awful", "hope", "feel", "wish", "best", "love", "should"]


@cache
def tokenizer_for(architecture):
    texts = list(pd.read_csv(shipped("data") / "sample" / "claims.csv")["text"])
    texts += [path.read_text() for path in sorted((shipped("data") / "prompts").glob("*.jinja"))] * 10
    texts += ["Yes", "No", "so Yes or No", " ".join(YES_WORDS + NO_WORDS) + " rose"] * 100
    special = SPECIAL_TOKENS[architecture]
    tokenizer = Tokenizer(models.BPE(unk_token=special.get("unk_token")))
    if architecture == "mistral":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    markers = [*special.values(), *(["<|start_header_id|>", "<|end_header_id|>"] if architecture == "llama3" else [])]
    options = {"special_tokens": markers, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options))
    around = (
        [special["cls_token"], "$A", special["sep_token"]] if "cls_token" in special else [special["bos_token"], "$A"]
    )
    ids = [(marker, tokenizer.token_to_id(marker)) for marker in markers]
    tokenizer.post_processor = processors.TemplateProcessing(single=around, special_tokens=ids)
    template = {"llama3": LLAMA_TEMPLATE, "mistral": MISTRAL_TEMPLATE}.get(architecture)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, model_max_length=512, **special
    )


def save_random_model(architecture, folder, device="cpu", **sizes):
    """Write a checkpoint as the Hub has it: encoders with a masked-language head, decoders in bf16."""
    tokenizer = tokenizer_for("llama3" if architecture == "granite" else architecture)
    sizes = sizes or TINY | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "initializer_range": 0.1}
    kind, extra = {
        "bert": ("bert", {}),
        "roberta": ("roberta", {"max_position_embeddings": 514, "type_vocab_size": 1}),
        "llama3": ("llama", {"max_position_embeddings": 8192}),
        "mistral": ("mistral", {"sliding_window": None}),
        "granite": ("granite", {"tie_word_embeddings": True, "max_position_embeddings": 8192}),
    }[architecture]
    config = transformers.AutoConfig.for_model(kind, **sizes, **extra)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        if FAMILIES.get(architecture) == "encoders":
            model = transformers.AutoModelForMaskedLM.from_config(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_model(tmp_path_factory, architecture):
    folder = tmp_path_factory.getbasetemp() / f"tiny-{architecture}"
    return folder if folder.exists() else save_random_model(architecture, folder)


def tiny_study(tmp_path_factory, out, architectures, *settings):
    """The paper profile with one seed, with tiny models for `architectures`, and without its other models."""
    changes = ["seeds=[42]", "device=cpu", "precision=fp32"]
    for name, family in FAMILIES.items():
        used = name in architectures
        change = f"model={json.dumps(str(tiny_model(tmp_path_factory, name)))}" if used else "enabled=false"
        changes.append(f"{family}.{name}.{change}")
    gc.freeze()  # each load collects garbage, and walking the imported libraries takes longer than a tiny run
    return Experiment.open("paper", out=out, settings=[*changes, *settings])


def made_up_rows(train=16, dev=6, test=6, claim_words=(2, 12), context_words=(0, 20)):
    """Rows whose words give their label away. Each word is one token."""
    rows = []
    for split, size in {"train": train, "dev": dev, "test": test}.items():
        chance = random.Random(split)
        for number in range(size):
            words = YES_WORDS if number % 2 else NO_WORDS
            clean, context = (
                " ".join(chance.choices(words, k=chance.randint(*k))) for k in (claim_words, context_words)
            )
            rows.append(
                {"split": split, "id": f"{split}-{number}", "clean": clean, "context": context, "gold": number % 2}
            )
    return pd.DataFrame(rows).assign(dataset="made_up", status="ok")


def run_cells(experiment, runs, rows):
    """Run `runs` on `rows`, and return their predictions."""
    run_grid(experiment, "stage", [replace(run, rows=rows) for run in runs])
    return experiment.results.predictions("stage")


def steps(experiment, kind):
    """The store's finished steps of one kind."""
    return {path.parent for path in (experiment.out / "store" / "steps").glob(f"{kind}-*/done.json")}


def tiny_detector_study(tmp_path_factory, *settings, out="tiny-detector"):
    settings = [f"detector.model={tiny_model(tmp_path_factory, 'roberta')}", "detector.frozen_layers=1", *settings]
    return Experiment.open("demo", out=tmp_path_factory.getbasetemp() / out, settings=settings)


def tiny_detector(tmp_path_factory):
    """The folder that notebook 12 writes, for a tiny random RoBERTa."""
    experiment = tiny_detector_study(tmp_path_factory)
    if not (experiment.out / "detector").exists():
        rows = detector_rows(experiment)
        write_detector(experiment, trained_adapter(experiment, rows), rows)
    return experiment.out / "detector"
