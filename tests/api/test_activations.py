import copy

import numpy as np
import pytest

import streampca as sp
from streampca.batches.devices import to_host
from tests.backends.devices import HAS_GPU, torch
from tests.helpers import assert_moments_match

DEVICE = "cuda" if HAS_GPU else "cpu"
nn = torch.nn


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)).to(DEVICE)


@pytest.fixture
def inputs():
    return torch.randn(5, 9, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def test_outputs_and_inputs_are_tracked_without_padding(model, inputs):
    mask = torch.ones(5, 9, dtype=torch.long, device=DEVICE).tril()
    with (
        sp.track_activations(model, ["2", "0"]) as outputs,
        sp.track_activations(model, "2", capture="input") as hidden,
    ):
        outputs.mask = hidden.mask = mask
        result = model(inputs)
    assert list(outputs) == ["0", "2"]
    # The next layer overwrites this one's output.
    assert_moments_match(outputs["0"], to_host(model[0](inputs)[mask > 0]))
    assert_moments_match(outputs["2"], to_host(result[mask > 0]))
    assert_moments_match(hidden["2"], to_host(model[:2](inputs)[mask > 0]))


def test_hooks_are_removed_after_an_error_and_can_be_attached_again(model, inputs):
    tracker = sp.track_activations(model, ["2"])
    tracker.mask = np.ones((9, 5))
    with pytest.raises(sp.StreamPCAError, match=r"output of '2'.*shape \(9, 5\)"), tracker:
        model(inputs)
    model(inputs)
    assert tracker["2"].count == 0
    tracker.mask = None
    with tracker:
        model(inputs)
        with pytest.raises(sp.StreamPCAError, match="already active"), tracker:
            pass
    assert tracker["2"].count == 45


@pytest.mark.parametrize("shape", [(45,), (5, 3, 3)])
def test_any_number_of_sample_dimensions_is_flattened(model, inputs, shape):
    mask = inputs[..., 0] > 0
    with sp.track_activations(model, "0", "input") as tracker:
        tracker.mask = mask if len(shape) == 1 else mask.reshape(shape).tolist()
        model[0](input=inputs.reshape(*shape, 4))
    assert_moments_match(tracker["0"], to_host(inputs[mask]))


def test_channels_and_tuple_outputs_are_tracked(inputs):
    layers = nn.ModuleDict({"conv": nn.Conv1d(9, 2, 1), "rnn": nn.GRU(4, 3)}).to(DEVICE)
    with sp.track_activations(layers, "conv", sample_dims=(0, 2)) as tracker:
        expected = layers["conv"](inputs).mT.reshape(-1, 2)
    assert_moments_match(tracker["conv"], to_host(expected))
    with sp.track_activations(layers, "rnn") as tracker:
        expected = layers["rnn"](inputs)[0].reshape(-1, 3)
    assert_moments_match(tracker["rnn"], to_host(expected))


@pytest.mark.filterwarnings("ignore:.*nested tensor")
def test_nested_tensors_of_a_transformer_encoder_are_tracked(inputs):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, mask = nn.TransformerEncoder(layer, 1).to(DEVICE).eval(), np.tri(5, 9, 2)
    is_padding = torch.tensor(mask == 0, device=DEVICE)
    with torch.no_grad(), sp.track_activations(encoder, "layers.0") as tracker:
        tracker.mask = mask
        result = encoder(inputs, src_key_padding_mask=is_padding)
    assert_moments_match(tracker["layers.0"], to_host(result[~is_padding]))


def test_a_model_that_is_already_compiled_is_tracked(model, inputs):
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(inputs)
    with sp.track_activations(model, "2") as tracker:
        result = compiled(inputs)
    assert_moments_match(tracker["2"], to_host(result.reshape(-1, 3)))


def test_a_copy_of_the_model_adds_no_rows_after_the_block(model, inputs, caplog):
    with sp.track_activations(model, ["0", "2"]) as tracker:
        model[0](inputs)
        duplicate = copy.deepcopy(model)
    duplicate(inputs)
    assert [accumulator.count for accumulator in tracker.values()] == [45, 0]
    assert "never called '2'" in caplog.text


def test_the_first_input_is_that_of_the_signature(inputs):
    layer, rows = nn.Bilinear(4, 2, 3).to(DEVICE), inputs[0]
    with sp.track_activations(layer, "", "input") as tracker:
        layer(input2=rows[:, :2], input1=rows)
    assert_moments_match(tracker[""], to_host(rows))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_counts_each_row_once(model, inputs, use_reentrant):
    from torch.utils.checkpoint import checkpoint

    with sp.track_activations(model, "0") as tracker:
        checkpoint(model, inputs.requires_grad_(), use_reentrant=use_reentrant).sum().backward()
    assert tracker["0"].count == 45
    assert inputs.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["0", "2.x"],), "'2.x', which is not the name of a submodule. The closest names are '2'"),
        (([],), "names is empty"),
        (("0", "both"), "capture must be .* not 'both'"),
    ],
)
def test_invalid_arguments_are_named(model, arguments, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.track_activations(model, *arguments)
