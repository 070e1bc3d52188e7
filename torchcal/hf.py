"""Hugging Face: calibration metrics for `Trainer`, and calibrated models that load without torchcal.

Nothing here imports transformers.
"""

from torchcal._training.huggingface.metrics import CalibrationMetrics
from torchcal._training.huggingface.options import option_logits
from torchcal._training.huggingface.saving import save_pretrained

__all__ = ["CalibrationMetrics", "option_logits", "save_pretrained"]
