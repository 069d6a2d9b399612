"""Declares the C extension. The rest of the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("preprocessing/native")

setup(
    ext_modules=[
        Extension(
            "patchwire.preprocessing.kernels._native",
            sources=sorted(str(path) for path in NATIVE.glob("*.c")),
            depends=sorted(str(path) for path in NATIVE.glob("*.h")),
            # A fused multiply-add rounds once where the references round twice.
            extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
            libraries=["m"],
            py_limited_api=True,
            # Without a compiler the install goes on, and Pillow and NumPy give the same bytes.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
