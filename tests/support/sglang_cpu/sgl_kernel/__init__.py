"""Stands in for SGLang's compiled kernels, so that its engine imports on a CPU. A kernel that is called raises."""

import importlib.abc
import importlib.machinery
import sys

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        # SGLang has a fallback of its own for the scalar types.
        is_ours = name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


def _operator(self, name, real=type(torch.ops.sgl_kernel).__getattr__):  # noqa: B008
    return __getattr__(name) if self.name == "sgl_kernel" and name.endswith("_cpu") else real(self, name)


sys.meta_path.append(_Submodules())
type(torch.ops.sgl_kernel).__getattr__ = _operator
