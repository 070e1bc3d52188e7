"""Calibrates a pretrained causal language model on real text, without ever holding its logits.

    pip install transformers
    python examples/language_model.py [my_text.txt]

It fits on half of the text's windows and scores the rest. The default text is the language reference that comes with
Python, and the model is downloaded on first use.
"""

import argparse
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchcal
from torchcal import functional as F


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, nargs="?", help="a UTF-8 text file")
    parser.add_argument("--models", nargs="+", default=["distilbert/distilgpt2"])
    parser.add_argument("--tokens", type=int, default=16_384, help="how many tokens of the text to use")
    parser.add_argument("--window", type=int, default=256, help="tokens in each sequence")
    parser.add_argument("--max-memory", default="500MB", help="past this, only sums are kept")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else " ".join(" ".join(topics.values()).split())
    device = "cuda" if torch.cuda.is_available() else "cpu"

    for name in arguments.models:
        ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
        windows = ids.unfold(0, arguments.window, arguments.window)
        chosen = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
        to_fit, held_out = windows[chosen[: arguments.tokens // arguments.window]].to(device).chunk(2)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)

        start = time.perf_counter()
        scaler = torchcal.TemperatureScaler(model)
        result = scaler.fit(list(to_fit.split(4)), step=torchcal.causal_lm_step, max_memory=arguments.max_memory).result
        print(f"{name}: T = {scaler.temperature:.3f}, from {result.n_samples:,} tokens")
        print(
            f"  the fit took {time.perf_counter() - start:.0f} s; the peak of RAM so far is {peak_megabytes():,.0f} MB"
        )
        print(f"  those tokens' logits would be {result.n_samples * model.config.vocab_size * 4 / 1e6:,.0f} MB")

        with torch.no_grad():
            hidden = torch.cat([model.base_model(part).last_hidden_state for part in held_out.split(4)])
        # A model with a bias, a scale or a soft cap after its body needs those here too.
        logits, labels = torchcal.LinearLogits(hidden[:, :-1], model.get_output_embeddings().weight), held_out[:, 1:]
        for stage, own in (("before", logits), ("after", scaler.calibrate(logits))):
            print(f"  held out, {stage:<6}  NLL {F.nll(own, labels):.4f}  ECE {F.calibration_error(own, labels):.4f}")


if __name__ == "__main__":
    main()
