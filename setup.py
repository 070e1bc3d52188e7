"""The native back end. It is optional: where it cannot be compiled, the install goes on without it."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# One wheel serves every Python from 3.11 on, but for the free-threaded ones, which have no stable ABI.
is_stable = not sysconfig.get_config_var("Py_GIL_DISABLED")

native = Extension(
    "torchcal._kernels.native._compiled",
    sources=sorted(glob("torchcal/_kernels/native/*.c")),
    depends=sorted(glob("torchcal/_kernels/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if is_stable else [],
    extra_compile_args=["-O3", "-g0", "-fvisibility=hidden"],
    libraries=["m"],
    py_limited_api=is_stable,
    optional=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_stable else {})
