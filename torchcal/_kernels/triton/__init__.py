"""The Triton back end, for CUDA."""

import triton.language as tl

if not hasattr(tl, "tuple"):
    raise ImportError("The kernels need Triton 3.3 or newer.")
