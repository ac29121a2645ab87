"""The GPU's kernels: on a GPU if there is one, and else in Triton's interpreter."""

import os
import warnings

import pytest
import torch

import gridgnn
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.nn.linalg import backend
from gridgnn.nn.linalg.resolvent import Resolvent
from gridgnn.nn.linalg.round_factor import RoundFactor
from tests.conftest import python
from tests.test_linalg import dense_laplacian

DEVICE = pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

COMPILE_KERNELS = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from gridgnn.nn.linalg.factor_triton import eliminate_kernel, substitute_kernel

pointers = dict.fromkeys(("values", "x", "multipliers", "inverse_pivots"), "*fp32")
pointers |= dict.fromkeys(("rounds", "forward", "backward"), "*i32")
for kernel in (eliminate_kernel, substitute_kernel):
    constants = {parameter.name: 16 for parameter in kernel.params if parameter.is_constexpr}
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    for capability in (75, 90):
        compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
        print("barrier" if "bar.sync" in compiled.asm["ptx"] and compiled.asm["cubin"] else "missing")
"""


@pytest.fixture
def triton_device(request, monkeypatch):
    monkeypatch.setattr(backend, "_TRITON_DEVICE", request.param)
    backend.can_launch_triton.cache_clear()
    yield request.param
    backend.can_launch_triton.cache_clear()


def assert_solves_like_dense(device, channel_count, system_count):
    tensors = tensors_of(gridgnn.load_grid("case14"), device)
    options = {"dtype": torch.float64, "device": device}
    weight = torch.rand(20, system_count, **options) * (torch.rand(20, system_count, device=device) > 0.2)
    ground, free = 0.01 + torch.rand(14, system_count, **options), torch.rand(14, system_count, device=device) > 0.2
    rhs = torch.randn(14, channel_count, system_count, **options)
    resolvent = Resolvent.factored(tensors.schedule, tensors.ends, weight, ground, free)
    x = resolvent(rhs).cpu()
    for system, is_free in enumerate(free.T.cpu()):
        matrix = dense_laplacian(tensors.ends.cpu(), weight[:, system].cpu(), 14) + ground[:, system].cpu().diag()
        expected = torch.linalg.solve(matrix[is_free][:, is_free], rhs[..., system].cpu()[is_free])
        torch.testing.assert_close(x[is_free, :, system], expected)
        assert not x[~is_free, :, system].any()
    return resolvent


@pytest.mark.parametrize("triton_device", [DEVICE], indirect=True)
@pytest.mark.parametrize(("channel_count", "system_count"), [(1, 35), (3, 11), (16, 4)])
def test_triton_solve_equals_dense_solve(triton_device, channel_count, system_count):
    assert isinstance(assert_solves_like_dense(triton_device, channel_count, system_count).solver, RoundFactor)


@pytest.mark.parametrize("triton_device", [DEVICE], indirect=True)
def test_reference_runs_with_one_warning_if_triton_cannot_launch(triton_device, monkeypatch):
    def raise_missing_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("gridgnn.nn.linalg.factor_triton.launch_elimination", raise_missing_compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert not isinstance(assert_solves_like_dense(triton_device, 2, 3).solver, RoundFactor)
    assert sum("Failed to find C compiler" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("triton_device", [DEVICE], indirect=True)
def test_kernels_launch_on_the_device_of_their_tensor(triton_device, monkeypatch):
    devices, device_of = [], torch.cuda.device_of
    monkeypatch.setattr(torch.cuda, "device_of", lambda tensor: devices.append(tensor.device.type) or device_of(tensor))
    assert_solves_like_dense(triton_device, 1, 1)
    assert devices == [triton_device] * 3  # the trial launch, the factorization and the solve


def test_kernels_compile_for_sm_75_and_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    assert python("-c", COMPILE_KERNELS, env=environment).split().count("barrier") == 4
