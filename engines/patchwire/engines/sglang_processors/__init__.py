"""Processors for SGLang to load: SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE=patchwire.engines.sglang_processors."""
