"""The Lightning callback and what it needs."""

# First, so that it sees which of Lightning's namespaces the user imported.
from torchcal._training.lightning import namespaces as namespaces
