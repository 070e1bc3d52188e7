"""The maps from raw to calibrated logits, a file each."""
