"""Folds an affine map into a network's last layer, so that calibration costs nothing at inference."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.fingerprint import Fingerprint, is_retrained
from torchcal._calibrators.layer import AffineForm
from torchcal._core.errors import RefusalError
from torchcal._core.pickles import public
from torchcal._core.precision import is_masked, without_autocast
from torchcal._core.resizing import is_resized
from torchcal._data.model import batch_on, device_of, preserving_state
from torchcal._data.outputs import Output, logits_of
from torchcal._data.spec import Layout, find_layout

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_KEEP_WRAPPER = "Keep the calibrator around the model instead."
_TOLERANCE = 1e-3
"""Of the largest logit. It allows for TF32 products; a layer that is not the last misses by far more."""


@public("torchcal")
def fold_into_linear(calibrator: Calibrator, example: Any = None, *, model: nn.Module | None = None) -> nn.Module:
    """A copy of the model whose last linear layer or convolution gives calibrated logits. Raises if not exact.

    A layer A x + c under the map W z + b becomes (W A) x + (W c + b).

    Args:
        calibrator: A fitted affine map of logits, or a chain of those: a temperature, a vector, a matrix, `PriorShift`,
            or `PlattScaler` on yes-or-no outputs.
        example: A batch of the model's inputs: a tensor, a tuple of arguments or a dict of keyword arguments.
            It finds the layer and checks the result. A plain `nn.Sequential` that ends in the layer needs none.
        model: The network, if the calibrator does not wrap it.

    Refused:
        - Something follows the layer: an activation, a scale, a mask or a skip connection. Interpolation after a
          convolution, and the choice of one token after a linear layer, commute with the map and pass.
        - The layer runs twice, or its weights are tied or used elsewhere.
        - The layer has its own `forward`, a hook or a parametrisation, or is quantised.
        - The layer is float16 or bfloat16, which would round the map. Fold into `model.float()`.
        - The scaler has `inputs="probs"`, or its classes are not on the layer's axis.

    Limits:
        Only the path that the example takes is checked, so if the net masks classes for some inputs, give such an
        input. A vector or a matrix gives a layer with `bias=False` a bias, so its state dict gains a key. The logits
        agree up to float32's rounding, so a near tie can fall the other way. What the net computes from its logits,
        such as a loss, now comes from calibrated ones. Two columns under Platt's map come out shifted by a constant
        in each row, which changes no probability.

    Returns:
        A module of the model's own class, which needs no torchcal. It is in eval mode, as the calibrator serves.

    Examples:
        >>> from torchcal import TemperatureScaler
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> folded = fold_into_linear(TemperatureScaler(net, temperature=2.0))
        >>> torch.equal(folded[2].weight, net[2].weight / 2)
        True
    """
    links, net = links_and_net(calibrator, model)
    if not isinstance(net, nn.Module):
        raise TypeError("There is no network to fold into. Pass it as model=, or wrap it in the calibrator.")
    require_own_weights(calibrator, net)
    _check_loaded(net)
    folded = fold(links[0], net, example, copied=copy.deepcopy)
    for link in links[1:]:
        fold(link, folded, example)
    return folded if calibrator.training or not net.training else folded.eval()


def links_and_net(calibrator: Calibrator, model: nn.Module | None) -> tuple[list[Calibrator], nn.Module | None]:
    """The maps in the order in which they apply, and the net inside them all."""
    if not isinstance(calibrator, Calibrator):
        raise TypeError(f"calibrator must be a fitted torchcal calibrator, but is a {type(calibrator).__name__}.")
    links = [*model._chain(), calibrator] if isinstance(model, Calibrator) else calibrator._chain()
    for link in links:
        _check_foldable(link)
    return links, links[0].model if model is None or isinstance(model, Calibrator) else model


def fold(
    scaler: Calibrator, model: nn.Module, example: Any, copied: Callable[[Any], Any] = lambda own: own
) -> nn.Module:
    """Fold one map into `copied(model)`, which is made only once the model has passed every check."""
    # Outside inference mode tensors count their in-place changes, and the layer can be trained or traced.
    with torch.inference_mode(False), _without_mixed_precision(model):
        output = scaler.output
        name, logits = (_last_in_sequence(model), None) if example is None else _traced_layer(model, example, output)
        _check_layer(model, name)
        layer: Any = model.get_submodule(name)
        width = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        layout = scaler._spec.layout or find_layout(replace(scaler._spec, class_dim=None), (1, width), None)
        form = _form_of(scaler, layout)
        if not form.treats_all_alike:
            _check_classes(scaler, layout, layer, logits)
        folded: nn.Module = copied(model)
        _rewrite(folded.get_submodule(name), form)
        if logits is not None:
            found, expected = logits_on(folded, example, output), scaler.calibrate(logits)
            _check_agreement(comparable(scaler, found), comparable(scaler, expected), logits)
    return folded


def _form_of(scaler: Calibrator, layout: Layout) -> AffineForm:
    form = scaler._affine_form(layout)
    if form is None:
        raise TypeError(
            f"This {type(scaler).__name__} is no affine map of the logits, so no linear layer can hold it. Fold a "
            "TemperatureScaler, VectorScaler, MatrixScaler, PriorShift, or a PlattScaler on yes-or-no outputs; or "
            "export the calibrator with its model."
        )
    return form


def _check_foldable(scaler: Calibrator) -> None:
    """Before a model is copied."""
    scaler._fitted_values()
    layout = scaler._spec.layout
    if layout is not None:  # Only affine maps can be given their values without a fit.
        _form_of(scaler, layout)
    if scaler._spec.inputs != "logits":
        raise ValueError(
            'A scaler with inputs="probs" takes a logarithm first, which no linear layer can do. '
            "Fit it on the model's logits."
        )


def _check_loaded(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, _LAYERS) and isinstance(layer.weight, nn.UninitializedParameter):
            raise ValueError(f"The layer {name!r} has no weights yet. Run the model once first.")


def comparable(scaler: Calibrator, logits: Tensor) -> Tensor:
    """Two columns less their mean, since Platt's map gives those as log-probabilities. Other logits as they are."""
    layout = scaler._spec.layout
    if layout is None or layout.sigmoid or layout.n_classes != 2 or scaler._any_width:
        return logits
    return logits - logits.mean(scaler._locate(logits)[1], keepdim=True)


@contextlib.contextmanager
def _without_mixed_precision(model: nn.Module) -> Iterator[None]:
    """Accelerate leaves a model's forward wrapped in autocast, and bound to that model even in a copy."""
    names = ("forward", "_original_forward") if "_original_forward" in vars(model) else ()
    wrappers = {name: vars(model).pop(name) for name in names if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(wrappers)


def plain_copy(model: nn.Module) -> Any:
    with torch.inference_mode(False), _without_mixed_precision(model):
        return copy.deepcopy(model)


def require_own_weights(calibrator: Calibrator, model: nn.Module) -> None:
    """A bare layer from a callback knows the weights that it was fitted on."""
    if calibrator.model is None and is_retrained(calibrator._model_marks(), Fingerprint(model).marks()):
        raise RefusalError(
            "other_model",
            "The calibrator was fitted on other weights than this model has, so it does not calibrate it. Evaluate "
            "these weights first, and take their own calibrator.",
        )


def logits_on(model: nn.Module, example: Any, output: Output) -> Tensor:
    # Copied, since a model may work in place on its input.
    example = example.detach().clone() if isinstance(example, Tensor) else copy.deepcopy(example)
    example = batch_on(example, device_of(model))
    with preserving_state(model), without_autocast(next(model.parameters(), torch.empty(0)).device):
        if isinstance(example, Mapping):
            return logits_of(model(**example), output)
        return logits_of(model(*example) if isinstance(example, tuple) else model(example), output)


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    runs_its_own = getattr(module.forward, "__func__", None) is kind.forward
    return isinstance(module, kind) and runs_its_own and not (module._forward_hooks or module._forward_pre_hooks)


def _last_in_sequence(model: nn.Module) -> str:
    module, path = model, []
    while _is_plain(module, nn.Sequential) and module._modules:
        path.append(next(reversed(module._modules)))
        module = module.get_submodule(path[-1])
    if not isinstance(module, _LAYERS):
        raise ValueError(
            f"The model's output comes from a {type(module).__name__}, so which nn.Linear gives it, if any, shows "
            "only when it runs. Pass a batch of its inputs as example=."
        )
    return ".".join(path)


def _traced_layer(model: nn.Module, example: Any, which: Output) -> tuple[str, Tensor]:
    """The layer whose very output the model returns, and that output. Equal values would not prove it."""
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, _LAYERS)}
    calls: list[tuple[str, Tensor, int]] = []

    def record(layer: Any, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((names[layer], output, output._version))

    handles = [layer.register_forward_hook(record) for layer in names]
    try:
        # Compiled code runs no hook that was added since. Asking for the stance imports the compiler, which is slow.
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
            logits = logits_on(model, example, which)
    finally:
        for handle in handles:
            handle.remove()
    if logits.numel() == 0:
        raise ValueError("example must hold at least one sample.")
    if calls:  # Before the search, since a cast after a half-precision layer would hide this cause.
        _check_precision(calls[-1][0], calls[-1][1].dtype)
    for name, output, version in calls:
        # Interpolation takes weighted means, which commute with an affine map of the classes.
        passes_on = is_resized if isinstance(model.get_submodule(name), nn.modules.conv._ConvNd) else _is_picked
        if (_is_reshaped(logits, output) or passes_on(logits, output)) and output._version == version:
            _check_precision(name, output.dtype)
            if sum(called == name for called, _, _ in calls) > 1:
                raise ValueError(f"The layer {name!r} runs more than once in a forward pass. {_KEEP_WRAPPER}")
            return name, logits
    if not calls:
        raise ValueError(
            "The model runs no nn.Linear or convolution of its own. If it was exported, scripted or quantised, fold "
            f"the calibrator into the original, and convert that. {_KEEP_WRAPPER}"
        )
    raise ValueError(
        "The model's output is not the untouched output of an nn.Linear or a convolution: something follows it, "
        f"such as an activation, a scale, a mask or a transpose. {_KEEP_WRAPPER}"
    )


def _is_reshaped(logits: Tensor, output: Tensor) -> bool:
    same_memory = logits.data_ptr() == output.data_ptr() and logits.numel() == output.numel()
    return logits is output or (same_memory and logits.is_contiguous() and output.is_contiguous())


def _is_picked(logits: Tensor, output: Tensor) -> bool:
    """One position of each sequence, as a decoder's classifier takes its last token."""
    fits = output.ndim == 3 and logits.shape == output.shape[::2]
    return fits and bool((output == logits[:, None]).all(2).any(1).all())


def _check_precision(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"The layer {name!r} works in {dtype}, which would round the map and move probabilities. "
            "Fold into model.float(), or keep the calibrator around the model, where it works in float32."
        )


def _check_layer(model: nn.Module, name: str) -> None:
    layer = model.get_submodule(name)
    kind = next(kind for kind in _LAYERS if isinstance(layer, kind))
    if not _is_plain(layer, kind) or not {"weight", "bias"} <= set(layer._parameters):
        raise ValueError(
            f"The layer {name!r} is not a plain nn.{kind.__name__}: it has its own forward, a hook or a "
            "parametrisation. Merge or remove that first."
        )
    own = list(layer.parameters(recurse=False))
    _check_precision(name, own[0].dtype)
    if any(type(tensor) is not nn.Parameter or tensor.is_meta for tensor in own):
        raise ValueError(f"The layer {name!r} is quantised, sharded or not loaded. Fold into a plain copy of it.")
    storages = {tensor.untyped_storage().data_ptr() for tensor in own}
    everything = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    for other, tensor in everything:
        dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if other.rpartition(".")[0] != name and dense and tensor.untyped_storage().data_ptr() in storages:
            raise ValueError(
                f"The layer {name!r} is tied to {other!r}, which folding would change too. "
                "Give the layer its own copy of the weights (in Hugging Face, also set config.tie_word_embeddings "
                "to False), or keep the calibrator around the model. To sample text, use generate(temperature=T)."
            )


def _check_classes(scaler: Calibrator, layout: Layout, layer: Any, logits: Tensor | None) -> None:
    is_linear = isinstance(layer, nn.Linear)
    class_dim = (scaler._spec.layout or scaler._spec).class_dim
    if (width := layer.out_features if is_linear else layer.out_channels) != layout.n_classes:
        raise ValueError(f"The scaler has {layout.n_classes} classes, but the layer has {width} outputs.")
    if not is_linear:
        axis = class_dim or 1 if logits is None else scaler._locate(logits)[1]
        if axis != 1 or (logits is not None and logits.shape[1] != width):
            raise ValueError(f"The scaler acts along axis {axis}, but a convolution along axis 1. {_KEEP_WRAPPER}")
        return
    on_last_axis = class_dim in (None, -1) if logits is None else scaler._locate(logits)[1] == logits.ndim - 1
    if not on_last_axis:
        raise ValueError(
            f"The scaler acts along axis {class_dim}, but an nn.Linear along the last. "
            "If they are the same axis, show it with example=."
        )


def _rewrite(layer: Any, form: AffineForm) -> None:
    if getattr(layer, "groups", 1) > 1:
        raise ValueError(f"The last convolution has groups, so its outputs do not share inputs. {_KEEP_WRAPPER}")
    old, class_axis = layer.weight, int(getattr(layer, "transposed", False))
    by_class = old.detach().transpose(0, class_axis)
    bias = old.new_zeros(len(by_class)) if layer.bias is None else layer.bias
    # With the bias as one more column, every column goes through the linear part of the map.
    columns = torch.cat([by_class.cpu().flatten(1), bias.detach().cpu()[:, None]], 1).double()
    if form.centers:
        columns -= columns.mean(0)
    weight = form.weight.cpu().double()
    columns = weight @ columns if weight.ndim == 2 else weight.reshape(-1, 1) * columns
    if form.bias is not None:
        columns[:, -1] += form.bias.cpu().double()
    columns = columns.to(old.dtype).to(old.device)
    if is_masked(bias).any() or not columns.isfinite().all():
        raise ValueError(f"The bias or the map masks a class, or the folded weights overflow. {_KEEP_WRAPPER}")
    new = columns[:, :-1].reshape(by_class.shape).transpose(0, class_axis)
    layer.weight = nn.Parameter(new.clone(memory_format=torch.contiguous_format), old.requires_grad)
    if layer.bias is not None or form.bias is not None:
        trained = (old if layer.bias is None else layer.bias).requires_grad
        layer.bias = nn.Parameter(columns[:, -1].clone(memory_format=torch.contiguous_format), trained)


def _check_agreement(found: Tensor, expected: Tensor, uncalibrated: Tensor) -> None:
    error = float((found - expected).abs().max())
    if not error <= _TOLERANCE * float(expected.abs().max()) + 1e-6 * float(uncalibrated.abs().max()):
        raise ValueError(
            f"On the example, the folded model differs from the calibrator by {error:.3g}. The model uses the "
            f"layer's weights elsewhere, or is random in eval mode. {_KEEP_WRAPPER}"
        )
