"""A pytest plugin that gives a machine with no GPU a pretend one: `pytest -p tests.stand_in_gpu`.

Tensors on it keep their values on the host and say that they are on cuda:0. It refuses what CUDA refuses, rounds to
TF32 where CUDA may, and `torch.cuda.set_sync_debug_mode` reports every operation that would wait for a real GPU. It
cannot show speed, a lack of memory, a race between streams or `torch.compile`. It changes the whole process.

Each Triton launch is prepared and counted as on a GPU, and then answered by torch on the host, which is quick. Those
of `forward` run in Triton's interpreter, and with `state.interprets` set all do.
"""

import contextlib
import functools
import importlib
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.interpreter import use_interpreter
from tests.stand_in_device import (
    Meter,
    OnGpu,
    Rules,
    answer_with,
    aten,
    count_launch,
    install_device,
    leaves_of,
    mapped,
    metered,
    seed_device,
    state,
    unwrapped,
    wait,
)
from torchcal._core import precision

__all__ = ["Meter", "install", "metered", "state"]

GPU = torch.device("cuda", 0)

PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}
NEED_FLOATS = PRODUCTS | {aten.mv, aten.addmv, aten.addmv_, aten.dot, aten.vdot, aten.convolution}
HOST_ONLY = {aten.histogram, aten._histogramdd_bin_edges, aten._histogramdd_from_bin_cts}
NONDETERMINISTIC = {aten.put, aten.put_, aten.nll_loss2d_forward, aten._adaptive_avg_pool2d_backward}
NONDETERMINISTIC |= {aten.grid_sampler_2d_backward, aten.reflection_pad2d_backward}


def check_operation(operation, args, kwargs):
    name = operation.overloadpacket
    if name in HOST_ONLY:
        raise NotImplementedError(f"Could not run '{name}' with arguments from the 'CUDA' backend.")
    if name in NEED_FLOATS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(f'"{name.__name__}_cuda" not implemented for {args[0].dtype}')
    if name is aten.linalg_lstsq and kwargs.get("driver") not in (None, "gels"):
        raise RuntimeError("torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA")
    if torch.are_deterministic_algorithms_enabled() and is_nondeterministic(operation, args):
        message = f"{name} does not have a deterministic implementation on CUDA"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)


def is_nondeterministic(operation, args):
    """As the documentation of `torch.use_deterministic_algorithms` lists them."""
    name = operation.overloadpacket
    if name is aten.bincount:
        return len(args) > 1 and args[1] is not None  # With weights.
    if name is aten.histc:
        return args[0].is_floating_point()
    if name in (aten.scatter_reduce, aten.scatter_reduce_):
        return args[4] == "prod"
    return name in NONDETERMINISTIC or operation in (aten.median.dim, aten.nanmedian.dim)


def run_operation(operation, args, kwargs):
    """Convolutions round their factors to TF32 by default, and matrix products where the user allows it."""
    name = operation.overloadpacket
    if name is aten.convolution and torch.backends.cudnn.conv.fp32_precision == "tf32":
        args = (*map(rounded_to_tf32, args[:2]), *args[2:])
    elif name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = (*args[:-2], *map(rounded_to_tf32, args[-2:]))
    return operation(*args, **kwargs)


def rounded_to_tf32(values):
    """TF32 keeps 10 of the 23 bits of a float32's fraction."""
    if values.dtype != torch.float32:
        return values
    return ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def run_kernel(kernel, interpret, *args, grid, warmup, **options):
    """Stands for the launch of any Triton kernel."""
    tensors = [part for part in (*args, *options.values()) if isinstance(part, torch.Tensor)]
    assert all(isinstance(part, OnGpu) for part in tensors), "a host pointer"
    count_launch(kernel.fn.__name__, {part.data_ptr(): part for part in tensors}.values(), is_triton=True)
    if not state.is_answered:
        with _disable_current_modes(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            interpret(kernel, *unwrapped(args), grid=grid, warmup=warmup, **unwrapped(options))


def answered_on_host(launch, answer):
    """The launch makes its tensors as ever, and they get the values that `answer` finds."""

    @functools.wraps(launch)
    def call(*args):
        if state.interprets:
            return launch(*args)
        with mock.patch.object(state, "is_answered", True):
            result = launch(*args)
        with _disable_current_modes():
            for made, value in zip(leaves_of([result]), leaves_of([answer(*unwrapped(args))]), strict=True):
                with torch.inference_mode(made.is_inference()):
                    made.on_host.copy_(value)
        return result

    return call


def stand_in_for_triton():
    from triton.runtime.interpreter import InterpretedFunction

    from torchcal._kernels.backends import Backend
    from torchcal._kernels.torch_ops import backend as torch_backend
    from torchcal._kernels.triton import launches

    InterpretedFunction.run = functools.partialmethod(run_kernel, InterpretedFunction.run)
    for name in vars(Backend):
        if not name.startswith("_") and hasattr(launches, name):
            setattr(launches, name, answered_on_host(getattr(launches, name), getattr(torch_backend, name)))


class Event:
    def __init__(self, **options):
        """Work is done as soon as it is asked for, so an event has nothing to record."""

    def record(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        wait()


class Stream:
    def __init__(self, device=GPU):
        self.device = device
        state.streams += 1

    def record_event(self):
        return Event()

    def wait_event(self, event):
        assert isinstance(event, Event)

    def wait_stream(self, stream):
        assert isinstance(stream, Stream)

    def synchronize(self):
        wait()


class Context(contextlib.nullcontext):
    """A class, since torch asks whether things are instances of `torch.cuda.device`."""


def stand_in_for_nccl():
    """A default group that asks for NCCL runs on gloo, but takes tensors only on the GPU."""
    start, describe = dist.init_process_group, dist.get_backend_config
    choose_device = dist.distributed_c10d._get_object_coll_device
    group = SimpleNamespace(is_nccl=False)

    def init_process_group(backend=None, *args, **kwargs):
        group.is_nccl = backend == "nccl"
        start("gloo" if group.is_nccl else backend, *args, **kwargs)

    def refuse_host_tensor(tensor):
        if group.is_nccl and tensor.is_cpu:
            raise RuntimeError("No backend type associated with device type cpu")

    def checked(collective):
        def call(*args, **kwargs):
            mapped(torch.Tensor, refuse_host_tensor, (args, kwargs))
            return collective(*args, **kwargs)

        return call

    dist.init_process_group = init_process_group
    dist.get_backend_config = lambda *args: "cuda:nccl" if group.is_nccl else describe(*args)
    dist.distributed_c10d._get_object_coll_device = lambda *args: "cuda" if group.is_nccl else choose_device(*args)
    for name in ("all_gather", "all_gather_into_tensor", "all_reduce", "broadcast", "gather", "reduce", "scatter"):
        setattr(dist, name, checked(getattr(dist, name)))


def pass_for_plain_tensors():
    """torchcal keeps its fastest paths from subclasses and dispatch modes, but must take them here."""
    precision.PLAIN_TYPES.add(OnGpu)
    n_modes = torch._C._len_torch_dispatch_stack
    precision._len_torch_dispatch_stack = lambda: max(0, n_modes() - 1)


def stand_in_for_torch_cuda():
    answers = {
        "_lazy_init": None,
        "current_device": 0,
        "current_stream": Stream(),
        "device_count": 1,
        "empty_cache": None,
        "get_device_capability": (7, 0),
        "get_device_name": "a stand-in GPU",
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        "mem_get_info": (2**36, 2**36),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "reset_peak_memory_stats": None,
        "set_device": None,
    }
    answer_with(torch.cuda, answers)
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda.stream = torch.cuda.device = Context
    torch.cuda.synchronize = lambda device=None: wait()
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(state, "sync_mode", mode)
    torch.cuda.default_generators = (state.generator,)
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = seed_device
    torch.cuda.get_rng_state_all = lambda: [state.generator.get_state()]
    torch.cuda.set_rng_state_all = lambda states: state.generator.set_state(*states)
    torch.cuda.stand_in = state
    torch.Tensor.cuda = lambda tensor, device=None, non_blocking=False: tensor.to(GPU, non_blocking=non_blocking)


def install():
    use_interpreter()
    importlib.import_module("torch._dynamo")  # It looks the GPU over, and must see that there is none.
    stand_in_for_triton()
    pass_for_plain_tensors()
    stand_in_for_torch_cuda()
    stand_in_for_nccl()
    install_device(Rules(GPU, check_operation, run_operation))


def pytest_configure():
    install()
