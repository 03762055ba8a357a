"""The matmul's inner loop, compiled for processors that the tests may not be running on."""

import re
from functools import partial

import pytest
from llvmlite import binding, ir
from numba import types

from twinpool.workers.kernels.cpu import formats, grouped, matmul

AVX512 = "x86_64-unknown-linux-gnu", "skylake-avx512", "avx512bw", (12, 31)
AVX2 = "x86_64-unknown-linux-gnu", "haswell", "avx2", (6, 7)
NEON = "aarch64-unknown-linux-gnu", "neoverse-n1", "neon", (6, 7)
FLOATS, SIZE = ir.FloatType().as_pointer(), ir.IntType(64)


def assembly(monkeypatch, target, emit, parameters):
    triple, processor, feature, (rows, vectors) = target
    monkeypatch.setattr(matmul, "TILE_ROWS", rows)
    monkeypatch.setattr(matmul, "MAX_VECTORS", vectors)
    monkeypatch.setattr(grouped, "HOST_FEATURES", {feature})
    monkeypatch.setattr(grouped, "_UNPACKS_AHEAD", target != AVX512)
    monkeypatch.setattr(formats, "HOST_FEATURES", {feature})
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), "multiply")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module.triple = triple
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=processor, opt=1)
    return machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize(
    ("target", "kind", "instruction"),
    [
        (AVX512, types.int16, r"vfmadd\w+ps.*zmm"),
        (AVX512, types.int8, r"vpmaddwd.*zmm"),
        (AVX2, types.int16, r"vfmadd\w+ps.*ymm"),
        (NEON, types.int16, r"fmla\s+v\d+\.4s"),
        (NEON, types.int8, r"sm[lu][al]l2?\s+v\d+\.4s"),
    ],
)
def test_matmuls_use_the_processors_whole_width(monkeypatch, target, kind, instruction):
    code, rows = pair_assembly(monkeypatch, target, kind), target[-1][0]
    assert len(re.findall(instruction, code)) >= rows * (rows + 1)  # for each row of each tile


def test_avx512_upcasts_bf16_with_one_shuffle(monkeypatch):
    code = pair_assembly(monkeypatch, AVX512, types.int16)
    assert len(re.findall(r"vpshufb.*zmm", code)) == 2 * matmul.TILE_ROWS  # each tile's two panels
    assert not re.search(r"vperm|vinsert|vpslld", code)


def pair_assembly(monkeypatch, target, kind):
    panels = ir.ArrayType(ir.IntType(kind.bitwidth).as_pointer(), 2)
    loop = matmul.Matmul(matmul.arithmetic_of(kind), False)
    parameters = [FLOATS, SIZE, FLOATS, SIZE, SIZE, panels, SIZE, panels]
    return assembly(monkeypatch, target, loop.emit, parameters)


# Multiplies for a panel, over all sizes of tile. A step of packed codes has four for each row.
WITH_UNPACKING = 4 * (2 + 1) + (6 + 4 + 3 + 2 + 1)


@pytest.mark.parametrize(
    ("target", "is_four_bit", "dequantize", "multiply", "num_multiplies"),
    [
        (AVX512, True, r"vpshufb.*zmm", r"vpmaddwd.*zmm", 4 * (8 + 4 + 3 + 2 + 1)),
        (AVX2, True, r"vpshufb.*ymm", r"vpmaddwd.*ymm", 2 * WITH_UNPACKING),
        (NEON, True, r"tbl\s+v\d+\.16b", r"sm[lu][al]l2?\s+v\d+\.4s", 8 * WITH_UNPACKING),
        (AVX512, False, r"vcvtph2ps.*zmm", r"vfmadd\w+ps.*zmm", 12 + 4 + 3 + 2 + 1),
        (NEON, False, r"fcvtl2?\s+v\d+\.4s", r"fmla\s+v\d+\.4s", 6 + 4 + 3 + 2 + 1),
    ],
)
def test_fp8_and_four_bits_are_dequantized_in_whole_vectors(
    monkeypatch, target, is_four_bit, dequantize, multiply, num_multiplies
):
    table, panels = ir.IntType(8).as_pointer(), ir.IntType(32 if is_four_bit else 8).as_pointer()
    parameters = [FLOATS, FLOATS, SIZE, SIZE, panels, SIZE, SIZE, FLOATS, table, panels, FLOATS]
    code = assembly(monkeypatch, target, partial(grouped.emit_multiply, is_four_bit), parameters)
    assert len(re.findall(dequantize, code)) >= 2 * 5  # for each panel of each tile
    assert len(re.findall(multiply, code)) >= 2 * num_multiplies
