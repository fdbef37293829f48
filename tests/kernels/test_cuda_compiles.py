"""What NVRTC makes of the CUDA source. None of this needs a GPU."""

import re

import pytest
import torch

from shardq8.kernels import cuda, packets, quantizer
from shardq8.kernels.cuda import nvrtc
from shardq8.kernels.interface import BackendError
from tests.kernels import machine_code, nvidia
from tests.kernels.cases import ADAMW, ALL, EACH_CODEC, EACH_DTYPE, LATTICE4, Case, over

ELF = b"\x7fELF"
both_versions = pytest.mark.parametrize("major", [12, 13], indirect=True)


@pytest.fixture(autouse=True)
def major(request):
    with nvidia.nvrtc(number := getattr(request, "param", 13)):
        assert nvrtc.version().startswith(f"{number}.")
        yield number


@both_versions
def test_it_compiles_for_every_target_from_sm_75_on(major):
    targets = [number for number in nvrtc.architectures() if number >= 75]
    assert {75, 80, 90, *((100, 120) if major == 13 else ())} <= set(targets)
    for number in targets:
        assert nvrtc.target_for(number) == f"sm_{number}"
        assert nvrtc.build(cuda.defines(ADAMW.variant), f"sm_{number}").startswith(ELF)


@both_versions
@over(ALL)
def test_every_variant_compiles(case, major):
    # The versions differ in the C++ that they accept, and the assembler takes half of the time.
    image = nvrtc.build(cuda.defines(case.variant), "sm_90" if major == 13 else "compute_90")
    assert image.startswith(ELF) if major == 13 else b".entry shardq8_step" in image


@both_versions
def test_the_quantizer_compiles():
    defines = cuda.converter_defines(quantizer.Quantizer(torch.float16))
    image = nvrtc.build(defines, "sm_75", "cuda/quantize.cu")
    assert image.startswith(ELF)


@both_versions
def test_the_compression_kernel_compiles_with_wide_loads_and_no_local_memory(major):
    for dtype in (torch.float32, torch.bfloat16) if major == 13 else (torch.float16,):
        defines = cuda.converter_defines(packets.Coder(dtype))
        assert nvrtc.build(defines, "sm_75", "cuda/packets.cu").startswith(ELF)
        ptx = nvrtc.build(defines, "compute_90", "cuda/packets.cu").decode()
        assert re.search(r"ld\.(global\.)?v4\.[ub]32", ptx)
        assert ".local" not in ptx


@both_versions
def test_a_card_newer_than_nvrtc_gets_ptx():
    newest = max(nvrtc.architectures())
    target = nvrtc.target_for(newest + 10)
    assert target == f"compute_{newest}"
    ptx = nvrtc.build(cuda.defines(ADAMW.variant), target)
    assert b".entry shardq8_step" in ptx
    assert ptx.endswith(b"\0"), "the driver reads PTX as a C string"


def test_a_card_older_than_nvrtc_is_refused():
    with pytest.raises(BackendError, match="cannot compile for sm_30"):
        nvrtc.target_for(30)


def test_a_compile_error_carries_the_log():
    variant = ADAMW.variant
    defines = [
        define.replace(variant.rule.native, "NoSuchRule") for define in cuda.defines(variant)
    ]
    with pytest.raises(BackendError, match="NVRTC failed(.|\n)*error"):
        nvrtc.build(defines, "sm_90")


@over([ADAMW, EACH_DTYPE[0], *LATTICE4])
def test_the_machine_code_is_lean(case):
    figures = machine_code.measure(case.variant)
    assert 20 < figures.instructions_per_element <= 90
    assert figures.instructions_per_element < figures.slowest_dense <= 90
    assert figures.registers <= (64 if case.codec_name == "lattice" else 72)
    assert figures.spills == figures.stack_bytes == 0
    assert figures.barriers == 0
    assert figures.wide_load_bytes == figures.elements * (case.weight.itemsize + case.grad.itemsize)


@over([*ALL, Case("adamw", "dynamic", torch.bfloat16, torch.bfloat16, stochastic=True)])
def test_no_variant_spills_registers(case):
    assert machine_code.stack_bytes(case.variant) == 0


def test_the_change_of_a_weight_does_not_flush_denormals():
    ptx = nvrtc.build(cuda.defines(ADAMW.variant), "compute_90").decode()
    step = ptx.split(".entry shardq8_step")[1].split(".entry")[0]
    # Two for each of a lane's eight weights, in three kinds of tile.
    assert step.count("fma.rn.f32") == 2 * 8 * 3


def test_the_norms_are_added_to_the_census_after_the_last_tile():
    opcodes, loops = machine_code.parsed(Case("lamb", "lattice").variant, "shardq8_measure")
    atomics = {opcode for opcode in opcodes if opcode.startswith(("RED", "ATOM"))}
    assert atomics
    assert len(loops) >= 3
    assert not any(atomics.intersection(loop) for loop in loops)


@over([case for case in EACH_CODEC if case.variant.codec.name == "lattice"])
def test_a_warp_meets_between_reading_its_scales_and_writing_them(case):
    ptx = nvrtc.build(cuda.defines(case.variant), "compute_90").decode()
    step = ptx.split(".entry shardq8_step")[1].split(".entry")[0]
    # With fp32 weights, only scales have 16 bits.
    order = " ".join(re.findall(r"ld(?=\.global\.u16)|st(?=\.global\.u16)|bar(?=\.warp)", step))
    assert order.count("ld bar st") == 3, "once in each kind of tile"
    assert "ld st" not in order


def test_the_measurement_sees_what_would_be_wrong():
    usage = " Function shardq8_step:\n  REG:72 STACK:8 SHARED:0"
    listing = """
.text.shardq8_step:
        /*0000*/        STL [R1], R2 ;
.L_x_0:
        /*0010*/        LDG.E.128 R4, desc[UR6][R2.64] ;
        /*0020*/        LDG.E.64 R8, desc[UR6][R2.64] ;
        /*0030*/        BAR.SYNC.DEFER_BLOCKING 0x0 ;
.L_x_1:
        /*0040*/   @!P0 LDL.LU R2, [R1] ;
        /*0050*/        STG.E.128 desc[UR6][R2.64], R4 ;
        /*0060*/    @P1 BRA `(.L_x_0) ;
        /*0070*/        EXIT ;
        /*0080*/        BRA `(.L_x_1) ;
"""
    assert machine_code.figures_from(usage, listing, ADAMW.variant) == machine_code.Figures(
        registers=72,
        stack_bytes=8,
        spills=2,
        elements=4,
        instructions_per_element=1.5,
        wide_load_bytes=16,
        barriers=1,
        slowest_dense=1.5,
    )
