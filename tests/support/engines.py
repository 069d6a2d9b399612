"""Real inference engines with no GPU: on loopback, offline, and reporting no usage."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import free_port, wait_until

OFFLINE_ON_THE_CPU = {
    # Empty, it also keeps vLLM from demanding a Triton that runs on the CPU.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "0",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


@contextmanager
def vllm_render(model, *flags):
    """Gives the URL of `vllm launch render`, and its process."""
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "launch", "render", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--mm-processor-cache-gb", "0", *flags]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | OFFLINE_ON_THE_CPU) as process,
    ):

        def has_started():
            text = os.pread(log.fileno(), 1 << 20, 0).decode()
            assert process.poll() is None, text[-4000:]
            return "Application startup complete" in text

        try:
            wait_until(has_started, 240)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()


def render(url, *parts):
    """Each part is text, or the kind and bytes of a file."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else _file(*part) for part in parts]
    body = json.dumps({"messages": [{"role": "user", "content": content}]}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions/render", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def _file(kind, data):
    uri = f"data:{'image/png' if kind == 'image' else 'video/mp4'};base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": uri}}
