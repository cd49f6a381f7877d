"""Local chat on a CUDA card: the batched decoder against stock generation, in bf16 and on 4-bit weights."""

import json

import pytest
import torch
from tiny_training import save_random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from contextclaim_nb.lib.models.causal import prompt_ids
from contextclaim_nb.lib.models.chat import Chat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")

PROMPTS = ["Tell me about the vaccine.", "Tell me about the price of eggs in the market this year.", "Tell me more."]


@pytest.fixture(params=["llama3", "mistral", "granite"])
def folder(request, tmp_path):
    return save_random_model(request.param, tmp_path / "model")


def test_batched_replies_are_those_of_stock_generation(folder, open_experiment):
    chat = Chat(
        open_experiment(f"chat.small.model={json.dumps(str(folder))}", "device=cuda", "precision=fp32"), "small"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for prompt, reply in zip(PROMPTS, chat.write(PROMPTS, 12, "test"), strict=True):
        ids = torch.tensor([prompt_ids(tokenizer, prompt)]).cuda()
        stock = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        assert reply["text"] == tokenizer.decode(stock, skip_special_tokens=True).strip()


@pytest.mark.parametrize("quantize", ["false", "true"])
def test_choices_and_schemas_hold_in_bf16(folder, open_experiment, quantize):
    settings = [f"chat.small.model={json.dumps(str(folder))}", f"chat.small.quantize={quantize}", "device=cuda"]
    chat = Chat(open_experiment(*settings), "small")
    for reply in chat.choose(PROMPTS, "label", ["Yes", "No"], 20, "test"):
        assert sum(reply["probabilities"]) == pytest.approx(1)
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    for reply in chat.fill(PROMPTS, [schema] * 3, 20, "test"):
        assert reply["value"] in ({"n": 1}, {"n": 2})
