"""What a map knows of the model that it wraps: the calibrators inside it, and the weights that it was fitted on."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from torchcal._calibrators.fingerprint import Fingerprint
from torchcal._calibrators.net_attributes import attribute_of_net
from torchcal._calibrators.state import FittedMap
from torchcal._core.errors import check_flag
from torchcal._data.model import check_model, set_mode
from torchcal._data.spec import Spec
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import write_calibrator

INNER = "inner."
"""What a file puts before the names of a wrapped calibrator's tensors."""
_OF_OTHER_WRAPPERS = ("module", "get_compiler_config")
"""`getattr(net, "module", net)` takes a wrapper off, and must not take this one. torch.compile sets the other."""


class Wrapper(FittedMap):
    _described = (*FittedMap._described, "_fingerprint")
    _fingerprint: Fingerprint | list[Any] | None = None
    """Of the net at the fit: as it was taken, or as a file holds it."""

    def __init__(self, spec: Spec, model: nn.Module | None) -> None:
        super().__init__(spec)
        self.model = check_model(model)
        self.training = False  # `eval()` would change the net's mode too.

    def __getattr__(self, name: str) -> Any:
        """What the calibrator lacks is looked up on the net, so that it can stand in for that."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            net = self._modules.get("model")
            if net is None or name.startswith("_") or name in _OF_OTHER_WRAPPERS:
                raise
        return attribute_of_net(self._chain(), name)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the calibrator and of its model."""
        self.training = check_flag("mode", mode)
        for child in self.children():
            set_mode(child, mode)
        return self

    @property
    def _bare(self) -> Self:
        """The same map with no model. It shares the fitted values."""
        bare = object.__new__(type(self))
        nn.Module.__init__(bare)
        own = {name: value for name, value in vars(self).items() if name not in vars(bare) and name != "_run_model"}
        vars(bare).update(own, model=None, training=False, _buffers=dict(self._buffers))
        bare._modules.update({name: child for name, child in self._modules.items() if name != "model"})
        return bare

    def save(self, path: PathLike, notes: str | None = None) -> None:
        """Write the map and every calibrator that it wraps, but not the net, to a file that `torchcal.load` opens.

        `path` may be an fsspec URL. Only a saved calibrator is ever replaced. `notes` replace the calibrator's own.
        """
        self.notes = self.notes if notes is None else notes
        write_calibrator(path, *self._with_inner())

    def _with_inner(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The description and the tensors of the whole chain."""
        description, tensors = self._description(), self._fitted_values()
        if isinstance(self.model, Wrapper):
            description["inner"], inner_tensors = self.model._with_inner()
            # Copies, since safetensors refuses tensors that share memory.
            tensors = tensors | {INNER + name: part.clone() for name, part in inner_tensors.items()}
        return description, tensors

    def _chain(self) -> list[Any]:
        """The calibrators that a call goes through, from the one around the net to this one."""
        return [*self.model._chain(), self] if isinstance(self.model, Wrapper) else [self]

    def _links(self) -> list[Any]:
        """The maps that stored outputs go through. Around a net, those are the outputs of all that this one wraps."""
        chain = self._chain()
        if chain[0].model is not None:
            return [self]
        return [link for link in chain if link.output == self.output]

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"model": self._model_marks()}

    def _restore(self, description: Mapping[str, Any]) -> None:
        super()._restore(description)
        self._fingerprint = description["model"]

    def _remember_net(self) -> None:
        net = self._chain()[0].model
        self._fingerprint = None if net is None else Fingerprint(net)

    def _model_marks(self) -> list[Any] | None:
        """Of the net at the fit. None if there was no net or no fit."""
        if isinstance(self._fingerprint, Fingerprint):
            self._fingerprint = self._fingerprint.marks()
        return self._fingerprint
