"""What every layer shares, and programs must not lean on: it may change in any release."""

__all__ = ["arrays", "buffers", "checks", "credentials", "extras", "inputs", "packing"]
