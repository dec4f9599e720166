"""The Triton kernels with no card: run by Triton's interpreter, and compiled for two generations."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cluster_lstm.kernels import triton_kernel as cell
from latent_space.kernels import triton_kernel as graph
from recsys_dssm.tuned import triton_kernel as table

INTERPRETED = """
import json, runpy, sys, torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder
from recsys_dssm.tuned import kernels, triton_kernel

writers, shared, store, launch = {}, [], InterpreterBuilder.create_masked_store, GridExecutor.__call__

def stored(builder, pointers, values, mask, *more):
    for address in pointers.data[mask.data.astype(bool)].ravel().tolist():
        if writers.setdefault(address, builder.grid_idx) != builder.grid_idx:
            shared.append(address)
    return store(builder, pointers, values, mask, *more)

def launched(*arguments, **options):
    writers.clear()
    return launch(*arguments, **options)

InterpreterBuilder.create_masked_store, GridExecutor.__call__ = stored, launched
errors = {pair.name: pair.error() for pair in runpy.run_path(sys.argv[1])["pairs"]("cpu", small=True)}

# Sums of halves are exact in any order, so both sides draw the same noise from the same accumulators.
start = torch.randn(9, 32).bfloat16()
factors = torch.arange(20) % 7, torch.arange(20) % 3, torch.ones(20), torch.randint(-2, 3, (3, 32)) / 2
halves = [start.clone(), start.clone()]
for update, own in zip((triton_kernel.update, kernels.update_in_torch), halves):
    update(own, torch.ones(9), *factors, 0.003, 1e-10)
same = float((halves[0] == halves[1]).float().mean()), float((halves[0] != start).float().mean())
print(json.dumps([errors, len(shared), len(writers), same]))
"""


def test_interpreted_each_matches_its_twin_and_no_two_programs_write_to_one_address():
    pairs = Path(__file__).parents[2] / "benchmarks" / "triton_pairs.py"
    command, env = [sys.executable, "-c", INTERPRETED, pairs], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    errors, shared, written, (same, moved) = json.loads(done.stdout)
    print(errors)
    assert len(errors) == 4 and max(errors.values()) < 1e-5
    assert written and not shared
    assert same == 1 and moved > 0.1


ROWWISE = "*fp32 *i64 *i64 *i64 *fp32 *fp32 fp32 fp32 i32"
KERNELS = {  # each with the types of its arguments, and its constants
    "rowwise": (table.rowwise, f"*fp32 {ROWWISE}", (False, 256)),
    "rowwise in bfloat16": (table.rowwise, f"*i16 {ROWWISE}", (True, 1024)),
    "all_pairs": (graph.all_pairs, "*fp32 " * 5 + "i32 i32", graph.tile_for(2)),
    "all_pairs in 16 dimensions": (graph.all_pairs, "*fp32 " * 5 + "i32 i32", graph.tile_for(16)),
    "sums": (cell.sums, "*fp32 " * 5 + "i32 " * 3, cell.TILE),
    "own_gradients": (cell.own_gradients, "*fp32 " * 7 + "i32 " * 3, cell.TILE),
    "neighbour_gradients": (cell.neighbour_gradients, "*fp32 " * 6 + "i32 " * 3, cell.TILE),
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", KERNELS)
def test_each_compiles_with_no_spills(tmp_path, monkeypatch, name, capability):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, types, constants = KERNELS[name]
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(kernel, signature, dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True)))
    Path("kernel.cubin").write_bytes(triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"])
    dump = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"
    usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.run(dump, capture_output=True, text=True).stdout))
    assert int(usage["REG"]) > 0 and usage["STACK"] == usage["LOCAL"] == "0"
