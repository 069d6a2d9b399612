"""How a request reaches a server and its result comes back."""
