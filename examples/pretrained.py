"""Ships three pretrained models calibrated, in every way, and checks that all ways agree.

    python examples/pretrained.py

It downloads about 460 MB, and needs the "hf" extra, onnx, onnxscript, onnxruntime, pillow and scikit-learn. The labels
are drawn from each model's own outputs at a known temperature, so the fits show only the mechanics.
"""

import inspect
import tempfile

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import torchcal

SUBJECTS = ["The film", "Her book", "This hotel", "The soup", "Our flight", "His talk"]
VERDICTS = ["was fine", "was long", "was not bad", "was odd", "could be worse", "was quiet", "was new", "ended"]
TEXTS = [f"{subject} {verdict}." for subject in SUBJECTS for verdict in VERDICTS]


def crops():
    photos = load_sample_images().images
    return [Image.fromarray(photo[top : top + 224, top : top + 224]) for photo in photos for top in (0, 100, 200)]


def fitted(calibrator, inputs):
    logits = calibrator.model(**inputs).logits.repeat(100, 1)
    truth = logits / 3 + torch.linspace(-0.5, 0.5, logits.shape[1])
    labels = truth.sigmoid().bernoulli() if logits.shape[1] == 1 else truth.softmax(1).multinomial(1)[:, 0]
    return calibrator.fit_logits(logits, labels)


def probabilities(logits):
    return logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)


def through_onnx(net, inputs):
    names = [name for name in inspect.signature(net.model.forward).parameters if name in inputs]
    example = tuple(inputs[name][:2] for name in names)
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in names),)
    graph = torch.onnx.export(net, example, dynamic_shapes=shapes, input_names=names, verbose=False)
    session = onnxruntime.InferenceSession(graph.model_proto.SerializeToString())
    return torch.from_numpy(session.run(None, {name: inputs[name].numpy() for name in names})[0])


def through_pipeline(task, model, samples, **processor):
    """The probability of each sample's top class."""
    rows = transformers.pipeline(task, model=model, **processor)(samples, top_k=1)
    return torch.tensor([row[0]["score"] for row in rows])


def ship(name, net, inputs, task, samples, **processor):
    expected = net.predict_proba(**inputs)
    top = expected.amax(1)
    errors = {
        "uncalibrated": probabilities(net.model(**inputs).logits) - expected,
        "folded": probabilities(torchcal.fold_into_linear(net, inputs)(**inputs).logits) - expected,
        "ONNX": probabilities(through_onnx(net, inputs)) - expected,
        "pipeline": through_pipeline(task, net, samples, **processor) - top,
    }
    with tempfile.TemporaryDirectory() as folder:
        torchcal.hf.save_pretrained(net, folder, inputs)
        errors["saved, in a pipeline"] = through_pipeline(task, folder, samples, **processor) - top

    largest = {way: float(error.abs().max()) for way, error in errors.items()}
    print(f"{name}, {type(net).__name__}: " + "; ".join(f"{way} {error:.1e}" for way, error in largest.items()))
    assert max(error for way, error in largest.items() if way != "uncalibrated") < 1e-4


def text_model(name, calibrator_class, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    texts = ([f"How was {subject.lower()}?" for subject in SUBJECTS] * len(VERDICTS), TEXTS) if pairs else (TEXTS,)
    inputs = dict(tokenizer(*texts, padding=True, return_tensors="pt"))
    samples = [{"text": query, "text_pair": text} for query, text in zip(*texts, strict=True)] if pairs else TEXTS
    ship(name, fitted(calibrator_class(model), inputs), inputs, "text-classification", samples, tokenizer=tokenizer)


def image_model(name):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model, images = transformers.AutoModelForImageClassification.from_pretrained(name), crops()
    inputs = {"pixel_values": torch.from_numpy(np.stack(processor(images)["pixel_values"]))}
    net = fitted(torchcal.TemperatureScaler(model), inputs)
    ship(name, net, inputs, "image-classification", images, image_processor=processor)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    print("The largest difference in a probability from that of the wrapper:")
    text_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", torchcal.VectorScaler, pairs=False)
    text_model("cross-encoder/ms-marco-MiniLM-L6-v2", torchcal.PlattScaler, pairs=True)
    image_model("microsoft/resnet-50")


if __name__ == "__main__":
    main()
