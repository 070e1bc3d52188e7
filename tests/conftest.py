import os

import pytest
import torch

from tests.interpreter import use_interpreter

if not torch.cuda.is_available():
    use_interpreter()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
