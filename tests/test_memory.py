"""A large model loads in little more memory than it then holds, even with the allocator as a run tunes it."""

import platform
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, GraniteConfig

LOAD = """
import re, sys, torch
from pathlib import Path
from transformers import GraniteForCausalLM
from contextclaim_nb.lib.accel.int8_loading import int8_works, load_in_int8
from contextclaim_nb.lib.core.hardware import tune_process

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

tune_process()
assert int8_works(torch.float32)
before = peak()
assert load_in_int8(Path(sys.argv[1]), torch.float32)
print(peak() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not torch.cpu._is_avx2_supported(), reason="glibc and AVX2")
def test_loading_in_8_bits_peaks_near_one_byte_for_each_weight(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 8}
    model = AutoModelForCausalLM.from_config(GraniteConfig(vocab_size=50, **sizes))
    model.bfloat16().save_pretrained(tmp_path)
    done = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True, check=True)
    assert int(done.stdout) / model.num_parameters() < 1.4
