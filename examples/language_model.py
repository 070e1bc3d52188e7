"""Token-level calibration of causal language models on a text of your choice.

    pip install transformers
    python examples/language_model.py my_text.txt

By default it compares SmolLM2-135M with its instruction-tuned version, which are downloaded on first use.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchcal


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    )
    parser.add_argument("--tokens", type=int, default=4096, help="how many tokens of the text to use")
    parser.add_argument("--window", type=int, default=256, help="tokens in each sequence")
    parser.add_argument("--max-memory", default="500MB", help="past this, only sums are kept")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    print(f"{'model':<40}{'tokens':>8}{'T':>8}{'NLL before':>12}{'NLL after':>11}  how")
    for name in arguments.models:
        tokenizer = AutoTokenizer.from_pretrained(name)
        ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        batches = ({"input_ids": window} for window in ids.split(arguments.window, dim=1))
        scaler = torchcal.TemperatureScaler(model)
        result = scaler.fit(batches, step=torchcal.causal_lm_step, max_memory=arguments.max_memory).result
        figures = f"{scaler.temperature:>8.3f}{result.nll_before:>12.4f}{result.nll_after:>11.4f}"
        print(f"{name:<40}{result.n_samples:>8,}{figures}  {result.mode}")


if __name__ == "__main__":
    main()
