"""Both backends against float64 autograd, across tile edges."""

import math
import random

import pytest
import torch

from act_kernels import linear_logprobs, logprobs
from tests.kernel.reference import assert_near, check_head, check_logits, problem

pytestmark = pytest.mark.usefixtures("small_tiles")

EVERYTHING = ("hidden", "weight", "bias")
frozen_and_trainable = pytest.mark.parametrize(
    "train", [("hidden",), EVERYTHING], ids=["frozen", "trainable"]
)


@pytest.fixture(params=["natural", "as_on_cuda"])
def on_either_device(request):
    if request.param == "as_on_cuda":
        request.getfixturevalue("as_on_cuda")


def strided(tensor, rng):
    """The same values: contiguous, spaced out, or with the dimensions stored in reverse."""
    layout = rng.choice(["contiguous", "spaced", "reversed"])
    if layout == "contiguous" or tensor.ndim == 0:
        return tensor
    if layout == "reversed":
        order = list(range(tensor.ndim))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    padded = tensor.new_full([2 * size + 1 for size in tensor.shape], 77)
    return padded[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def awkward(rng, device, seed):
    shape = rng.choice([(), (1,), (5,), (2, 3), (2, 1, 3)])
    sizes = rng.choice([1, 7, 70]), rng.choice([2, 47, 48, 49, 101])
    hidden, weight, targets, bias = problem(shape, *sizes, device, seed=seed)
    for index in range(targets.numel()):
        targets.view(-1)[index] = rng.choice([-100, 0, sizes[1] - 1, rng.randrange(sizes[1])])
    return hidden, weight, targets.to(rng.choice([torch.int32, torch.int64])), bias


@pytest.mark.parametrize("seed", range(16))
def test_random_heads(runner, seed):
    rng = random.Random(seed)
    hidden, weight, targets, bias = (strided(x, rng) for x in awkward(rng, runner.device, seed))
    check_head(
        runner.backend,
        hidden,
        weight,
        targets,
        rng.choice([None, bias]),
        train=rng.choice([(), ("hidden",), ("hidden",), ("weight",), ("bias",), EVERYTHING]),
        temperature=rng.choice([1.0, 0.6, 2]),
        softcap=rng.choice([None, 4.0, 5000]),
        entropy_grad=rng.random() < 0.4,
    )


@pytest.mark.parametrize("seed", range(10))
def test_random_logits(runner, seed):
    rng = random.Random(seed)
    hidden, weight, targets, _ = awkward(rng, runner.device, seed)
    check_logits(
        runner.backend,
        strided(hidden @ weight.T, rng),
        strided(targets, rng),
        temperature=rng.choice([1.0, 0.6, 2]),
        entropy_grad=rng.random() < 0.5,
    )


@frozen_and_trainable
@pytest.mark.usefixtures("on_either_device")
@pytest.mark.parametrize("entropy_grad", [False, True])
def test_every_option_at_once(runner, train, entropy_grad):
    hidden, weight, targets, bias = problem((6,), 70, 101, runner.device)
    targets[:3] = torch.tensor([47, -100, 48])
    options = {"temperature": 0.7, "softcap": 5.0, "entropy_grad": entropy_grad}
    check_head(runner.backend, hidden, weight, targets, bias, train=train, **options)


def test_shifted_logits_and_repeated_hidden_rows(runner):
    hidden, weight, targets, _ = problem((2, 4), 8, 70, runner.device)
    check_logits(runner.backend, (hidden @ weight.T)[:, :-1], targets[:, 1:])
    check_head(runner.backend, hidden[0, :1].expand(4, 8), weight, targets[0])


def test_an_entropy_loss_alone(runner):
    hidden, weight, targets, _ = problem((3,), 8, 60, runner.device)
    hidden.requires_grad_()
    entropy = torch.distributions.Categorical(logits=hidden.double() @ weight.double().T).entropy()
    (expected,) = torch.autograd.grad(entropy.sum(), hidden)
    options = {"entropy_grad": True, "backend": runner.backend}
    for scores in (
        linear_logprobs(hidden, weight, targets, **options),
        logprobs(hidden @ weight.T, targets, **options),
    ):
        assert_near(torch.autograd.grad(scores.entropy.sum(), hidden)[0], expected, 3e-5)


@frozen_and_trainable
def test_very_unlikely_targets_and_a_rising_peak(runner, train):
    hidden, weight, targets, _ = problem((3,), 8, 101, runner.device)
    targets[:] = torch.tensor([0, 50, 60])
    bias = torch.linspace(-300, 100, 101, device=runner.device)
    check_head(runner.backend, hidden, weight, targets, bias, train=train)


@frozen_and_trainable
@pytest.mark.usefixtures("as_on_cuda")
def test_near_certain_targets_keep_their_gradient_in_bfloat16(runner, train):
    hidden, weight, targets, bias = problem((3,), 16, 101, runner.device, torch.bfloat16)
    targets[:], bias[70] = 70, 30
    check_head(runner.backend, hidden, weight, targets, bias, train=train, tolerance=0.06)


@frozen_and_trainable
@pytest.mark.usefixtures("on_either_device")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
def test_sixteen_bit_heads(runner, train, dtype, tolerance):
    inputs = problem((3,), 16, 60, runner.device, dtype)
    check_head(runner.backend, *inputs, train=train, tolerance=tolerance)


@frozen_and_trainable
@pytest.mark.usefixtures("as_on_cuda")
def test_float16_keeps_probabilities_below_its_range(runner, train):
    # The whole gradient comes from columns of probability e**-18, which float16 rounds to zero.
    hidden = torch.zeros(1, 1, dtype=torch.float16, device=runner.device, requires_grad=True)
    weight, bias = hidden.new_full((40, 1), 1000), hidden.new_full((40,), -18)
    weight[:2], bias[:2] = 0, 0
    weight.requires_grad_("weight" in train)
    scores = linear_logprobs(hidden, weight, torch.tensor([0]), bias, backend=runner.backend)
    scores.logprobs.sum().backward()
    assert hidden.grad.item() == pytest.approx(-38 * 1000 * math.exp(-18) / 2, rel=0.01)


def test_mixed_dtypes(runner):
    hidden, weight, targets, bias = problem((3,), 8, 60, runner.device)
    inputs = hidden.bfloat16(), weight, targets, bias.double()
    check_head(runner.backend, *inputs, train=EVERYTHING, tolerance=0.005)


@frozen_and_trainable
def test_a_bias_can_mask_whole_tiles(runner, train):
    hidden, weight, targets, bias = problem((2,), 8, 150, runner.device)
    targets[:], bias[:48], bias[96:144] = 50, -math.inf, -math.inf
    check_head(runner.backend, hidden, weight, targets, bias, train=train)


@frozen_and_trainable
@pytest.mark.parametrize(("shape", "vocabulary"), [((0,), 9), ((2, 0), 9), ((2,), 1)])
def test_no_tokens_and_no_choice(runner, train, shape, vocabulary):
    hidden, weight, targets, bias = problem(shape, 4, vocabulary, runner.device)
    check_head(runner.backend, hidden, weight, targets, bias, train=train)
    check_logits(runner.backend, hidden @ weight.T, targets, entropy_grad=True)


@frozen_and_trainable
@pytest.mark.usefixtures("on_either_device")
def test_every_target_ignored(runner, train):
    hidden, weight, targets, bias = problem((3,), 4, 9, runner.device)
    check_head(runner.backend, hidden, weight, targets.fill_(-100), bias, train=train)


@pytest.mark.usefixtures("on_either_device")
def test_nan_is_dropped_from_ignored_rows_and_kept_in_others(runner):
    hidden, weight, targets, _ = problem((3,), 8, 60, runner.device)
    hidden[1] = math.nan
    leaves = [x.requires_grad_() for x in (hidden, weight, hidden @ weight.T)]

    def both():
        head = linear_logprobs(hidden, weight, targets, backend=runner.backend)
        return head.logprobs, logprobs(leaves[2], targets, backend=runner.backend).logprobs

    assert [x.isnan().tolist() for x in both()] == [[False, True, False]] * 2
    targets[1] = -100
    total = sum(both()).sum()
    assert all(x.isfinite().all() for x in (total, *torch.autograd.grad(total, leaves)))


@frozen_and_trainable
def test_autocast_has_no_effect(runner, train):
    inputs = problem((3,), 8, 60, runner.device)
    with torch.autocast(runner.device, torch.bfloat16):
        check_head(runner.backend, *inputs, train=train)
