"""All-reduce, residual and RMSNorm as one operator."""

import pytest
import torch
import torch.distributed as dist

import oxccl.torch
from oxccl.torch import all_reduce_norm

EPS = 1e-5


def randoms(seed, shape, dtype, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def case(shape, dtype, device, members=None):
    """This rank's input, weight and residual, and the sum, which is added in float32 in rank order."""
    members, rank = members or range(dist.get_world_size()), dist.get_rank()
    total = sum(randoms(each, shape, dtype, device).float() for each in members).to(dtype)
    seeds = (rank, shape), (100 + rank, shape[-1:]), (200 + rank, shape)
    return *(randoms(seed, size, dtype, device) for seed, size in seeds), total


def assert_is_norm(result, rows, weight, bias=0.0):
    wide = rows.double()
    expected = wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * (bias + weight.double())
    torch.testing.assert_close(result.double(), expected, rtol=torch.finfo(rows.dtype).eps / 2 + 1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 2880), (2, 5, 100), (7168,), (0, 64)])
def test_in_place(shape, dtype, device):
    hidden, weight, residual, total = case(shape, dtype, device)
    expected = total + residual
    assert all_reduce_norm(hidden, weight, residual, eps=EPS, weight_bias=1.0) is hidden
    assert torch.equal(residual, expected)
    assert_is_norm(hidden, expected, weight, 1.0)


def test_without_a_residual_the_sum_replaces_a_strided_input(device):
    hidden, weight, _, total = case((4, 512), torch.bfloat16, device)
    hidden = hidden.t().contiguous().t()
    result = all_reduce_norm(hidden, weight, eps=EPS, out=torch.empty_like(hidden))
    assert torch.equal(hidden, total)
    assert_is_norm(result, total, weight)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_fp8(is_dynamic, device):
    hidden, weight, residual, _ = case((5, 4096), torch.bfloat16, device)
    fp8 = torch.empty_like(hidden, dtype=torch.float8_e4m3fn)
    scales = torch.full((5, 1) if is_dynamic else (1,), 0.01, device=device)
    all_reduce_norm(hidden, weight, residual, fp8_out=fp8, **{"scales_out" if is_dynamic else "scale": scales})
    wide, scales = hidden.cpu().float(), scales.cpu()
    if is_dynamic:
        assert torch.equal(scales, wide.abs().amax(-1, keepdim=True) / 448)
    expected = (wide / scales if is_dynamic else wide * (1 / scales)).clamp(-448, 448).to(fp8.dtype)
    assert torch.equal(fp8.cpu().float(), expected.float())


def test_a_graph_replays(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    hidden, weight, residual, total = case((4, 8192), torch.bfloat16, device)
    out, graph = torch.empty_like(hidden), torch.cuda.CUDAGraph()
    all_reduce_norm(hidden.clone(), weight)
    with torch.cuda.graph(graph):
        all_reduce_norm(hidden, weight, residual, eps=EPS, out=out)
    for _ in range(3):
        expected = total + residual
        graph.replay()
        assert torch.equal(residual, expected)
        assert_is_norm(out, expected, weight)


def test_explain_says_why_a_norm_is_not_fused(device):
    choices = [oxccl.torch.explain("all_reduce", torch.empty(2, it, device=device), norm=True) for it in (4096, 4095)]
    assert [it.unfused for it in choices] == [None, "a row is not a multiple of 16 bytes"]


def test_wrong_arguments_are_refused_and_the_group_goes_on(device):
    hidden, weight, residual, total = case((2, 64), torch.float16, device)
    fp8 = torch.empty_like(hidden, dtype=torch.float8_e4m3fn)
    for arguments, words in [
        ({"weight": weight[:32]}, r"weight must be \[64\]"),
        ({"residual": residual.float()}, "residual must be"),
        ({"residual": hidden}, "overlap"),
        ({"fp8_out": fp8}, "either scale or scales_out"),
        ({"fp8_out": fp8, "scales_out": torch.empty(3, device=device)}, "must hold 2"),
        ({"eps": -1.0}, "epsilon"),
        ({"input": hidden.double()}, "takes rows of"),
    ]:
        with pytest.raises(ValueError, match=words):
            all_reduce_norm(**{"input": hidden, "weight": weight, **arguments})
    assert_is_norm(all_reduce_norm(hidden, weight, eps=EPS), total, weight)


@pytest.mark.parametrize("is_default", [True, False])
def test_compiles_into_one_graph(is_default, device, rank, compiler):
    group = None if is_default else dist.new_subgroups(2)[0]
    members = None if is_default else [rank // 2 * 2, rank // 2 * 2 + 1]

    @torch.compile(fullgraph=True, dynamic=True, backend=compiler)
    def layer(hidden, weight, residual):
        return -all_reduce_norm(hidden * 2, weight, residual, eps=EPS, group=group)

    for tokens in (3, 6):
        hidden, weight, residual, total = case((tokens, 256), torch.bfloat16, device, members)
        expected = total * 2 + residual
        assert_is_norm(-layer(hidden, weight, residual), expected, weight)
        assert torch.equal(residual, expected)
