"""What `torchcal.hf` exports."""
