"""Loads the plugin where SGLang imports this package by name, and has not found its entry point."""

from sglang.srt.plugins.hook_registry import HookRegistry

from patchwire.engines.sglang_processors import hook

hook()
HookRegistry.apply_hooks()
