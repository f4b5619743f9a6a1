"""A Llama checkpoint on llama.cpp's own server, with weights and cache in fp32. `llama-server` must be on PATH."""

import contextlib
import json
import shutil
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from aitune_triton.server.lifetime import LOOPBACK, free_ports, watched
from aitune_triton.server.programs import Program
from benchmarks.by_hand.peers import INSTALLED

_SLOTS, _TOKENS_OF_A_SLOT = 4, 2048


def _write_gguf(checkpoint, tokenizer, path):
    sys.path.append(str(INSTALLED))
    import gguf

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")  # It is sent ids, so how it would split a text does not count.
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_ready(url):
    try:
        urllib.request.urlopen(f"{url}/health").close()
    except urllib.error.URLError:
        return False
    return True


@contextlib.contextmanager
def serving_llama_cpp(checkpoint):
    """Yields a function from a conversation and a number of tokens to the greedy reply."""
    if not (program := shutil.which("llama-server")):
        raise click.ClickException("llama-server is not on PATH.")
    tokenizer, scratch, port = AutoTokenizer.from_pretrained(checkpoint), Path(tempfile.mkdtemp()), free_ports().http
    _write_gguf(checkpoint, tokenizer, scratch / "model.gguf")
    url = f"http://{LOOPBACK}:{port}"

    def reply(conversation, count):
        ids = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
        options = {"n_predict": count, "temperature": 0, "logit_bias": [[tokenizer.eos_token_id, False]]}
        body = json.dumps({"prompt": ids, "return_tokens": True, **options}).encode()
        with urllib.request.urlopen(f"{url}/completion", body) as response:
            return tokenizer.decode(json.load(response)["tokens"], skip_special_tokens=True)

    flags = ["--model", "model.gguf", "--offline", "--host", LOOPBACK, "--port", port, "--log-disable"]
    flags += ["--parallel", _SLOTS, "--ctx-size", _SLOTS * _TOKENS_OF_A_SLOT, "--threads", torch.get_num_threads()]
    flags += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    with watched(Program([program]), list(map(str, flags)), scratch, None) as server:
        while not _is_ready(url):
            if server.poll() is not None:
                raise click.ClickException("llama-server did not start.")
            time.sleep(0.2)
        yield reply
