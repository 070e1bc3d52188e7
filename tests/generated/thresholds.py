"""Shrinks the library's size thresholds, so that small inputs take the paths of large ones.

This is the only file of the generated tests that names anything private.
"""

import contextlib
import importlib

import pytest

THRESHOLDS = [
    # Sampling.
    ("_fitting.temperature.fit", "_CHEAP_SCORES", 64),
    ("_fitting.temperature.fit", "_LEAST_SAMPLE", 2),
    ("_fitting.temperature.fit", "ENOUGH_SAMPLE", 8),
    ("_fitting.logistic", "_MANY_SCORES", 32),
    ("_fitting.logistic", "_SAMPLE_ROWS", 8),
    ("_fitting.screening", "_GLANCE_SCORES", 16),
    ("_fitting.screening", "_GLANCE_ROWS", 4),
    ("_fitting.label_leaks", "_FEW_ROWS", 10),
    ("_fitting.stated", "_GLIMPSE_SCORES", 16),
    ("_fitting.screening", "CLOSE_LOOK", 512),
    ("_report.repairs", "CLOSE_LOOK", 512),
    ("_report.sums", "_PILOT_ROWS", 32),
    # Polling, and checks that are put off.
    ("_data.reader", "POLLS", (1, 2, 4)),
    ("_data.runs", "POLLS", (1, 2, 4)),
    ("_data.runs", "_MOST_SCORES", 512),
    ("_data.reader", "_MOST_PENDING", 5),
    ("_data.source", "_WORTH_DEFERRING", 16),
    ("_data.rules", "_SMALL_BATCH", 32),
    # Pages, blocks and tiles.
    ("_data.pages", "HOST_PAGE", 512),
    ("_data.source", "HOST_PAGE", 512),
    ("_data.pages", "_MAPPED_PAGE", 1024),
    ("_storage.array_files", "_WORTH_MAPPING", 256),
    ("_fitting.temperature.head_start", "ENOUGH_SAMPLE", 8),
    ("_data.pages", "_DEVICE_PAGE", 1024),
    ("_data.pages", "_SMALLEST_PAGE", 256),
    ("_data.batch", "HOST_BLOCK", 256),
    ("_data.batch", "DEVICE_BLOCK", 512),
    ("_data.rows", "_TINY_BLOCKS", 64),
    ("_calibrators.layer", "_TILE_SCORES", 64),
    ("_core.block", "_CPU_TILE", 256),
    ("_core.block", "_ACCELERATOR_TILE", 512),
    ("_kernels.torch_ops.bins", "_ONE_HOT_ELEMENTS", 1024),
    ("_fitting.standard_error", "_FEW_ROWS", 32),
    ("_fitting.standard_error", "_CPU_SLOPES", 128),
    ("_fitting.standard_error", "_DEVICE_SLOPES", 256),
    ("_measures.decomposition", "_GROUP_ELEMENTS", 256),
    ("_measures.decomposition", "_MANY_POSITIVES", 8),
    ("lightning.capture.module_outputs", "_SMALL", 64),
    # Overflow.
    ("_data.collector", "ALWAYS_FREE", 256),
    ("_fitting.spline_bins", "_MANY_ROWS", 64),
    ("_fitting.columns", "_MOST_KEPT", 256),
    ("_calibrators.isotonic", "_MANY_SCORES", 64),
    ("_data.read", "_FILE_CACHE", 2048),
    ("_data.collector", "_MOST_SAMPLE_ROWS", 16),
]


@contextlib.contextmanager
def thresholds(are_small):
    """A module or a constant that no longer exists raises an error."""
    with pytest.MonkeyPatch.context() as patch:
        if are_small:
            # All imports come first, or a module could import a small value from another and keep it for good.
            modules = {name: importlib.import_module(f"torchcal.{name}") for name, _, _ in THRESHOLDS}
            for name, constant, value in THRESHOLDS:
                patch.setattr(modules[name], constant, value, raising=True)
        yield
