"""The SDK. It imports neither torch nor Pillow."""

import ml_dtypes  # noqa: F401 (a slow import, better paid here than at the first result)

from patchwire.client._async_client import AsyncClient
from patchwire.client._client import Client, Transport
from patchwire.client.transport import Tls
from patchwire.internal.inputs import Media

__all__ = ["AsyncClient", "Client", "Media", "Tls", "Transport"]
