"""`quantize` and `dequantize`, on every back end."""

import pytest
import torch

from shardq8 import dequantize, quantize
from shardq8.kernels import quantizer
from shardq8.kernels.interface import BackendError
from tests.kernels.harness import CPU, random


def check(backend, tensor, book, block_size, signed=True):
    options = {"signed": signed, "block_size": block_size, "backend": backend.name}
    result = quantize(tensor.to(backend.device), book, **options)
    restored = dequantize(result, backend=backend.name).cpu()
    assert (restored.shape, restored.dtype) == (tensor.shape, tensor.dtype)
    if tensor.numel():
        blocks = tensor.reshape(-1).double().split(block_size or tensor.numel())
        assert result.scales.tolist() == [float(block.abs().max()) for block in blocks]
        scales = torch.cat([block.abs().max().expand(len(block)) for block in blocks])
        values = result.code_book.cpu()[result.codes.cpu().view(-1).int()]
        normalised = (torch.cat(blocks) / scales).nan_to_num()
        nearest = (normalised[:, None] - result.code_book.cpu()).abs().amin(dim=1)
        assert ((normalised - values).abs() <= nearest + 3e-7 * normalised.abs()).all()
        assert torch.equal(restored.view(-1), (values * scales.float()).to(tensor.dtype))
    return result


@pytest.mark.parametrize("book", ["dynamic", "linear", "quantile"])
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("block_size", [64, 256, 4096, None])
def test_each_element_gets_the_nearest_code(backend, book, signed, block_size):
    tensor = random((37, 131), 0)
    tensor[1] = 0
    check(backend, tensor if signed else tensor.abs(), book, block_size, signed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_shape_and_strides(backend, dtype):
    base = random((20, 30), 0, dtype)
    for tensor in (base[:0], base[0, 0], base.t(), base[1:, 1::2], base[0].expand(9, 30), base[1:]):
        check(backend, tensor, "quantile", 128)


def test_one_block_over_many_threads_chunks(backend):
    tensor = random((70_001,), 0)
    tensor[40_000] = -1000
    assert quantize(tensor.to(backend.device), block_size=None, backend=backend.name).scales == 1000


def test_the_code_books():
    tensor = torch.randn(300_000)
    counts = quantize(tensor, "quantile", block_size=None).codes.bincount(minlength=256)
    assert 0.5 < counts.min() / counts.float().mean() < counts.max() / counts.float().mean() < 1.5
    for signed, levels in [(True, 127), (False, 255)]:
        values = tensor if signed else tensor.abs()
        result = quantize(values, "linear", signed=signed, block_size=None)
        unit = values.abs().max() / levels
        assert (dequantize(result) - values).abs().max() <= 0.5001 * unit
        assert 0 in result.code_book


def test_bitsandbytes_reads_dynamic_codes():
    functional = pytest.importorskip("bitsandbytes.functional")
    result = quantize(random((5000,), 0), block_size=2048)
    theirs = functional.dequantize_blockwise(result.codes, absmax=result.scales, blocksize=2048)
    torch.testing.assert_close(dequantize(result), theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize("wild", [torch.nan, -torch.inf])
def test_values_that_are_not_finite_are_refused(backend, wild):
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantize(torch.tensor([1, wild, 2], device=backend.device), backend=backend.name)


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        ([1.0], {}, "dense tensor"),
        (torch.ones(3).to_sparse(), {}, "dense tensor"),
        (torch.ones(3).double(), {}, "not torch.float64"),
        (-torch.ones(3), {"signed": False}, "negative"),
        (torch.ones(3), {"block_size": 100}, "power of two"),
        (torch.ones(3), {"code_book": "nf4"}, "Unknown code book"),
        (torch.ones(3), {"backend": "tpu"}, "Unknown backend"),
    ],
)
def test_bad_arguments_are_named(tensor, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(tensor, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": 64}, "scales must hold 16"),
        ({"code_book": torch.ones(16)}, "code_book must hold 256"),
        ({"codes": torch.ones(1000)}, "codes must be torch.uint8"),
        ({"dtype": torch.int8}, "dtype must be"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dequantize(quantize(torch.ones(1000))._replace(**change))


def test_the_self_check_sees_a_wrong_tail():
    def faulty(task):
        quantizer.Quantizer.reference(task)
        task.codes[-1] = 0

    with pytest.raises(BackendError, match="self-check"):
        quantizer.Quantizer(torch.float32).check(faulty, CPU)
