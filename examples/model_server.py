"""A tiny random-weight model server that spends no CPU on preprocessing. It needs the [torch] extra.

python examples/model_server.py --port 8000
curl --data-binary @photo.jpg http://127.0.0.1:8000/embed
"""

import argparse
import contextlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from patchwire.client import Client
from patchwire.errors import PatchwireError

HTTP_STATUS = {"INVALID_ARGUMENT": 400, "RESOURCE_EXHAUSTED": 429, "UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 504}


class TinyEncoder(torch.nn.Module):
    """One token a patch, pooled into an embedding."""

    def __init__(self, patch_size: int = 40, width: int = 16) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Linear(2 * patch_size * patch_size * 3, width)
        self.head = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Linear(width, width))

    @torch.inference_mode()
    def forward(self, vision_patches_bthwc: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(vision_patches_bthwc.flatten(1).float())).mean(0)


def handler(client: Client, model: TinyEncoder) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            image = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                result = client.process(image, "inkling", timeout=30)
            except PatchwireError as error:
                self.answer(HTTP_STATUS.get(error.code, 500), reason=error.reason, message=str(error))
            else:
                self.answer(200, tokens=result.plan.num_tokens, embedding=model(**result.to_torch()).tolist())

        def answer(self, status: int, **body: object) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() + b"\n")

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--server", help="a patchwire server's address; without it, a private one starts")
    options = parser.parse_args()
    with (
        Client(options.server) as client,
        ThreadingHTTPServer(("127.0.0.1", options.port), handler(client, TinyEncoder())) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"POST an image to http://127.0.0.1:{server.server_port}/embed", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
