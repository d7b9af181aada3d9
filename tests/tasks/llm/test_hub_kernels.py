"""No code comes from the Hub. A server on loopback stands in for it, and must hear nothing."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from fedloom.system.hub_kernels import forbid_hub_kernels
from fedloom.tasks.llm.sft import Sft

PROGRAM = """
import sys

import pytest
import transformers

early = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])

import fedloom

late = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for model in (early, late):
    model.train().eval()
    assert not getattr(model, "use_kernels", False)

# As bitsandbytes does at its import, on some CPUs.
import kernels

with pytest.raises(Exception, match="fedloom-fetches-no-kernels"):
    kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")
"""


def test_no_model_asks_for_kernels_whether_it_is_loaded_before_fedloom_or_after(llama):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        unset = ("USE_HUB_KERNELS", "LOCAL_KERNELS", "HF_HUB_OFFLINE")
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        done = subprocess.run([sys.executable, "-c", PROGRAM, llama], env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert (done.returncode, asked) == (0, []), done.stderr


def test_a_models_config_cannot_name_a_kernel(llama, tmp_path):
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "someone/attention"}))
    task = Sft(config.parent, tmp_path)
    assert task.pretrained.config()._attn_implementation is None
    assert task.model().config._attn_implementation == "sdpa"


def test_a_user_can_allow_them_and_keeps_their_local_ones(monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", own := "kernels-community/rwkv=/mine")
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    forbid_hub_kernels()
    assert (os.environ["USE_HUB_KERNELS"], os.environ["LOCAL_KERNELS"]) == ("1", own)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    forbid_hub_kernels()
    assert [entry for entry in os.environ["LOCAL_KERNELS"].split(":") if "/rwkv" in entry] == [own]
