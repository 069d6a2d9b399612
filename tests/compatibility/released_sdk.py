"""The release runs this: `released_sdk ADDRESS TRANSPORT FOLDER`. It prints what its SDK got from that server."""

import json
import sys
from pathlib import Path

from patchwire.client import Client, _layout
from tests.compatibility import cases


def main(address, transport, folder):
    routes, lay_out = set(), _layout.lay_out

    def watched(recipe, name, *rest):
        routes.add("ycbcr" if name == "ycbcr" else "pixels")
        return lay_out(recipe, name, *rest)

    _layout.lay_out = watched
    with Client(address, transport) as client:
        report = {"results": cases.outcomes(client, Path(folder)), "calls": cases.other_outcomes(client, Path(folder))}
        report["uploads"] = cases.uploads(client)
        report["transport"] = client.process(cases.media(cases.PHOTO), "inkling").transport
        report["presets"] = client.info().presets
    print(json.dumps(report | {"routes": sorted(routes)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
