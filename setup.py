"""The native back end. It is optional: where it cannot be compiled, the install goes on without it."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "torchcal._kernels.native._compiled",
    sources=sorted(glob("torchcal/_kernels/native/*.c")),
    depends=sorted(glob("torchcal/_kernels/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-g0", "-fvisibility=hidden"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
