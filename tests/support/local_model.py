"""A real model behind llama.cpp's own server. It is so small that it proves only the protocol."""

import fcntl
import json
import re
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from tests.support.daemon import running
from tests.support.programs import CACHE, program_from_conda
from tests.support.waiting import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 32_768
"""The server allows no more context than the model's file declares, and an agent's first request needs this."""
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def _tensors(path):
    """Yields each tensor of a safetensors file of bfloat16, which is the upper half of a float32."""
    import numpy

    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            halves = numpy.frombuffer(content[start + first : start + last], "<u2")
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def _write_gguf(source, target):
    import gguf

    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in _tensors(source / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE pairs neighbouring rows, not a head's halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = values.astype("float16") if values.ndim == 2 else values
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_file():
    from huggingface_hub import hf_hub_download

    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "model.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (target := CACHE / f"{MODEL.partition('/')[2]}.gguf").exists():
            paths = [hf_hub_download(MODEL, name, cache_dir=CACHE / "models") for name in _FILES]
            _write_gguf(Path(paths[0]).parent, unfinished := target.with_suffix(".new"))
            unfinished.rename(target)
    return target


class LlamaServer:
    def __init__(self, port, key):
        self.url, self.key = f"http://127.0.0.1:{port}", key

    def get(self, path):
        return httpx2.get(self.url + path, headers={"Authorization": f"Bearer {self.key}"}, trust_env=False, timeout=60)

    def tokens(self):
        """Returns how many tokens it has read, not counting those that it had cached, and how many it has written."""
        metrics = dict(re.findall(r"(?m)^llamacpp:(\w+) (\S+)$", self.get("/metrics").text))
        return int(float(metrics["prompt_tokens_total"])), int(float(metrics["tokens_predicted_total"]))


@contextmanager
def llama_server(folder, key):
    program = program_from_conda("llama.cpp", "9222", build="cpu*").with_name("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = LlamaServer(port, key)
    options = f"--jinja --metrics --offline --alias small --parallel 1 --temp 0 --ctx-size {CONTEXT} --port {port}"

    def is_up():
        with suppress(httpx2.TransportError):
            return server.get("/health").is_success

    # The model would go on for thousands of words, so the server ends each reply after the first. Threads that wait
    # for each other are slow on a busy machine.
    limits = ("--reverse-prompt", " ", "--threads", "1")
    argv = (program, "--model", model_file(), "--api-key", key, *limits, *options.split())
    with open(folder / "llama.log", "wb") as log, running(*argv, env={"HOME": str(folder)}, stdout=log, stderr=log):
        eventually(is_up, "llama.cpp start")
        yield server


if __name__ == "__main__":
    program_from_conda("llama.cpp", "9222", build="cpu*")
    model_file()
