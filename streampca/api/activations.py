"""Accumulating the activations of a PyTorch module's layers through forward hooks."""

import inspect
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from difflib import get_close_matches
from typing import Any, Literal, Self

from streampca.batches.validation import to_batch
from streampca.errors import StreamPCAError
from streampca.formatting import format_list
from streampca.options import MissingPolicy, Precision
from streampca.stats.accumulator import Accumulator


class ActivationTracker(Mapping[str, Accumulator]):
    """The accumulator of each tracked submodule, by name. Hooks are attached within ``with``.

    Attributes
    ----------
    mask : tensor, array or None
        The weights of the next forward passes, in the shape of the sample dimensions. A position
        of weight 0 is left out.
    """

    def __init__(
        self,
        modules: Mapping[str, Any],
        capture: str,
        sample_dims: Sequence[int] | None,
        options: Mapping[str, Any],
    ) -> None:
        self.mask: Any = None
        self._modules, self._capture, self._sample_dims = modules, capture, sample_dims
        dims = (0, 1) if sample_dims is None else sample_dims
        self._accumulators = {name: Accumulator(sample_dims=dims, **options) for name in modules}
        self._hooks: ExitStack | None = None
        self._called: set[str] = set()

    def __enter__(self) -> Self:
        import torch

        if self._hooks is not None:
            raise StreamPCAError("This tracker is already active, and would count each row twice.")
        with ExitStack() as stack:
            # Code that torch.compile has already compiled would not call new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name in self._modules:
                stack.callback(self._register_hook(name).remove)
            self._hooks = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.close()
        if self._called and (uncalled := [repr(name) for name in self if name not in self._called]):
            logging.getLogger("streampca").warning(
                "The model never called %s, so no rows were tracked there.", format_list(uncalled)
            )

    def __getitem__(self, name: str) -> Accumulator:
        return self._accumulators[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._accumulators)

    def __len__(self) -> int:
        return len(self._accumulators)

    def __repr__(self) -> str:
        return f"ActivationTracker({list(self)}, capture={self._capture!r})"

    def _register_hook(self, name: str) -> Any:
        from torch.utils.module_tracker import ModuleTracker

        module, autograd_state = self._modules[name], ModuleTracker()

        def record_values(values: object) -> None:
            # A copy of the model keeps its hooks, and gradient checkpointing repeats the forward
            # pass during the backward one.
            if self._hooks is not None and not autograd_state.is_bw:
                self._add_values(name, values)

        if self._capture == "output":
            return module.register_forward_hook(lambda _, args, output: record_values(output))
        parameters = list(inspect.signature(module.forward).parameters)
        return module.register_forward_pre_hook(
            lambda _, args, kwargs: record_values((args, [*map(kwargs.get, parameters)], kwargs)),
            with_kwargs=True,
        )

    def _add_values(self, name: str, values: object) -> None:
        self._called.add(name)
        try:
            if (tensor := _find_first_tensor(values)) is None:
                raise StreamPCAError("It holds no tensor.")
            mask = None if self.mask is None else to_batch(self.mask, "mask")
            if tensor.is_nested:
                tensor, mask = _concatenate_sequences(tensor, mask)
            elif self._sample_dims is None:
                tensor, mask = _reshape_to_tokens(tensor, mask)
            self._accumulators[name].update(tensor, mask)
        except StreamPCAError as error:
            raise type(error)(f"Cannot track the {self._capture} of {name!r}. {error}") from None


def track_activations(
    module: Any,
    names: str | Iterable[str],
    capture: Literal["output", "input"] = "output",
    *,
    sample_dims: Sequence[int] | None = None,
    precision: Precision = "double",
    missing: MissingPolicy = "error",
    half_life: float | None = None,
) -> ActivationTracker:
    """Accumulate the activations of submodules while a ``with`` block runs the model.

    Parameters
    ----------
    module : torch.nn.Module
        The model.
    names : str or iterable of str
        The submodules, as ``module.named_modules()`` names them.
    capture : {"output", "input"}, default "output"
        Which values to accumulate. Of several, the first tensor is taken.
    sample_dims : sequence of int, optional
        The dimensions that index samples, such as ``(0, 2, 3)`` for the channels of a
        convolution. The default is all but the last.
    precision, missing, half_life
        As for `Accumulator`.

    Returns
    -------
    ActivationTracker
        A context manager, and a mapping from each name, in the model's order, to its
        `Accumulator`. Set its ``mask`` to an attention mask to leave out padding.

    Raises
    ------
    StreamPCAError
        If a name is not a submodule, or an option is invalid.

    Examples
    --------
    >>> with sp.track_activations(model, ["h.0.mlp"]) as tracker:  # doctest: +SKIP
    ...     tracker.mask = attention_mask
    ...     model(tokens, attention_mask=attention_mask)
    >>> tracker["h.0.mlp"].moments.covariance()  # doctest: +SKIP
    """
    if capture not in ("output", "input"):
        raise StreamPCAError(f'capture must be "output" or "input", not {capture!r}.')
    if not hasattr(module, "named_modules"):
        raise StreamPCAError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    submodules = dict(module.named_modules(remove_duplicate=False))
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in names:
        if name not in submodules:
            similar = get_close_matches(str(name), submodules, cutoff=0)
            raise StreamPCAError(
                f"names includes {name!r}, which is not the name of a submodule. The closest names "
                f"are {format_list([repr(each) for each in similar])}."
            )
    if not names:
        raise StreamPCAError("names is empty. Pass the name of at least one submodule.")
    # In the model's order, so that every rank iterates over a tracker in the same order.
    selected = {name: submodule for name, submodule in submodules.items() if name in names}
    options = {"precision": precision, "missing": missing, "half_life": half_life}
    return ActivationTracker(selected, capture, sample_dims, options)


def _find_first_tensor(values: object) -> Any:
    import torch

    if isinstance(values, torch.Tensor):
        return values
    items = list(values.values()) if isinstance(values, Mapping) else values
    found = map(_find_first_tensor, items if isinstance(items, tuple | list) else ())
    return next((tensor for tensor in found if tensor is not None), None)


def _concatenate_sequences(tensor: Any, mask: Any) -> tuple[Any, Any]:
    """A nested tensor, which `torch.nn.TransformerEncoder` makes, has its padding removed."""
    import torch

    sequences = tensor.unbind()
    if mask is not None:
        rows = zip(torch.as_tensor(mask), sequences, strict=False)
        mask = torch.cat([weights[: len(sequence)] for weights, sequence in rows])
    return torch.cat(sequences), mask


def _reshape_to_tokens(tensor: Any, mask: Any) -> tuple[Any, Any]:
    """Return the shape (batch, token, feature), or (token, feature) if that is the tensor's."""
    sample_shape = tuple(tensor.shape[:-1])
    if mask is not None and tuple(mask.shape) != sample_shape:
        # Some layers receive the sequences of a batch concatenated in one dimension.
        if sample_shape != (math.prod(mask.shape),):
            raise StreamPCAError(
                f"mask has shape {tuple(mask.shape)}, but the sample dimensions have shape "
                f"{sample_shape}. Set mask for each forward pass, and use another tracker for "
                "layers that need another mask."
            )
        mask = mask.reshape(-1)
    if tensor.ndim <= 3:
        return tensor, mask
    return tensor.flatten(0, -2), None if mask is None else mask.reshape(-1)
