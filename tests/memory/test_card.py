"""The pretended GPU: that it computes what torch does, holds what CUDA would, and leaves nothing behind."""

import copy
import io
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

from oomkit import InputError
from oomkit.memory import Trace, trace
from oomkit.memory.cuda.autocast import LISTS
from oomkit.support.cards import CARDS, CONTEXT_BYTES
from oomkit.support.units import GiB, MiB


def pretended():
    """Values are real here, unlike in a plan."""
    return Trace(pretend=True)


def planned(program, gpu="a100-80"):
    with trace(plan=True, gpu=gpu) as memory:
        program()
    return memory.report


@pytest.mark.parametrize("policy", LISTS)
def test_the_autocast_lists_are_those_of_torchs_header(policy):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macro = re.search(rf"#define AT_FORALL_{policy}\(_\)((.*\\\n)+.*)", header)[1]
    theirs = {name.replace(", ", ".") for name in re.findall(r"_\((.*?)\)", macro) if "dimname" not in name.lower()}
    ours = set(LISTS[policy].split())
    assert theirs == ours if torch.__version__ >= "2.13" else theirs <= ours


def test_autocast_gives_cudas_dtypes_on_the_card_and_leaves_the_host_alone():
    with pretended():
        on_card, on_host = torch.ones(4, 4, device="cuda"), torch.ones(4, 4)
        with torch.autocast("cuda"):
            half = on_card @ on_card
            results = half, half.exp(), half.softmax(0), torch.cat([half, half]), on_host @ on_host
        assert [result.dtype for result in results] == [torch.half, torch.float, torch.float, torch.half, torch.float]
        assert half.cpu().numpy().dtype == "float16"


def _packed(layer, values):
    return layer(pack_padded_sequence(values, [5, 3, 2], batch_first=True))[0].data


KERNELS = {
    "lstm": (lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), lambda layer, x: layer(x)[0]),
    "gru's state": (lambda: nn.GRU(8, 6), lambda layer, x: layer(x)[1]),
    "packed lstm": (lambda: nn.LSTM(8, 6), _packed),
    "rms norm": (lambda: nn.RMSNorm(8), lambda layer, x: layer(x)),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), lambda layer, x: layer(x)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_fused_kernel_has_torchs_values_and_gradients(name):
    build, call = KERNELS[name]
    layer, values = build(), torch.randn(3, 5, 8)

    def results(device):
        own, inputs = copy.deepcopy(layer).to(device), values.clone().to(device).requires_grad_()
        output = call(own, inputs)
        return output, *torch.autograd.grad(output.cos().sum(), [inputs, *own.parameters()])

    expected = results("cpu")
    with pretended():
        found = results("cuda")
        assert found[0].is_cuda
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("gpu", "dtype", "size", "key_heads", "backends", "fused"),
    [
        ("a100-80", torch.bfloat16, 64, 2, None, True),
        ("a100-80", torch.float32, 64, 8, None, True),
        ("a100-80", torch.float32, 64, 2, None, False),  # only FlashAttention takes grouped queries
        ("a100-80", torch.float32, 63, 8, None, False),
        ("a100-80", torch.float64, 64, 8, None, False),
        ("a100-80", torch.bfloat16, 64, 8, SDPBackend.MATH, False),
        ("t4", torch.float16, 64, 8, None, True),
        ("t4", torch.bfloat16, 64, 8, None, False),
    ],
)
def test_attention_forms_its_matrix_outside_the_fused_kernels(gpu, dtype, size, key_heads, backends, fused):
    def program():
        query = torch.randn(1, 8, 8192, size, dtype=dtype, device="cuda", requires_grad=True)
        key = query[:, :key_heads]
        with sdpa_kernel(backends or [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            F.scaled_dot_product_attention(query, key, key, dropout_p=0.1, enable_gqa=key_heads < 8).sum().backward()

    assert (planned(program, gpu).peak_tensor_bytes < 8 * 8192**2 * 4) == fused


def test_a_long_recurrent_layer_is_one_operation_with_cudnns_reserve():
    with trace(plan=True, gpu="t4") as memory:
        nn.LSTM(8, 256, 2).cuda()(torch.randn(8000, 16, 8, device="cuda"))
    assert memory.tracer.operations < 200
    assert memory.report.peak_tensor_bytes == pytest.approx(4 * 8000 * 16 * 256 * 12, rel=0.01)  # 11, and the output


def test_a_recurrent_layer_takes_an_empty_batch():
    with trace(plan=True, gpu="t4"):
        output, _ = nn.LSTM(8, 6).cuda()(torch.ones(5, 0, 8, device="cuda"))
    assert output.shape == (5, 0, 6)


@pytest.mark.parametrize(("gpu", "workspace"), [("t4", 8_519_680), ("h100", 32 * MiB)])
def test_training_holds_two_workspaces_of_cublas_and_the_report_shows_each_part(gpu, workspace):
    report = planned(lambda: nn.Linear(2048, 2048).cuda()(torch.ones(2, 2048).cuda()).sum().backward(), gpu)
    memory = report.to_dict()["memory"]
    assert memory["on_card"]["workspaces"] == pytest.approx(2 * workspace, rel=0.01)
    assert (
        memory["device_bytes"] == memory["cuda_peak_reserved_bytes"] + CONTEXT_BYTES == sum(memory["on_card"].values())
    )
    assert all(part in str(report) for part in ("tensors", "workspaces", "fragmentation", "context"))


def test_a_card_counts_its_context_and_a_budget_alone_counts_tensors():
    def status(**options):
        with trace("8GiB", plan=True, **options) as memory:
            torch.empty(int(7.8 * GiB), dtype=torch.uint8)
        return memory.report.status

    assert (status(), status(gpu="t4")) == ("ok", "over_budget")


def test_an_unknown_card_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=", ".join(CARDS)):
        trace(plan=True, gpu="t5")


def _in_a_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2).cuda()))
    thread.start()
    thread.join()
    return made[0]


def _loaded():
    torch.save(torch.ones(2), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0", weights_only=True)


def _by_default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        return torch.Tensor([1, 2]) + torch.ones(2)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def _in_a_device_block():
    with torch.device("cuda"):
        return nn.Linear(2, 2).weight


SPELLINGS = {
    "a number": lambda: torch.ones(2).to(0),
    "a device from a number": lambda: torch.ones(2, device=torch.device(0)),
    "a module's": lambda: nn.Linear(2, 2).to(0).weight,
    "a literal": lambda: torch.tensor([1.0], device="cuda"),
    "a legacy type": lambda: torch.ones(2).type(torch.cuda.FloatTensor),
    "a legacy constructor": lambda: torch.cuda.LongTensor([1]),
    "like another": lambda: torch.ones(2).type_as(torch.ones(1).cuda()),
    "new from another": lambda: torch.ones(1).cuda().new_tensor([1.0]),
    "pinned first": lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True),
    "a generator": lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda")),
    "a deep copy": lambda: copy.deepcopy(torch.ones(2).cuda()),
    "a thread": _in_a_thread,
    "a checkpoint": _loaded,
    "the default type": _by_default_type,
    "a device block": _in_a_device_block,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_way_onto_the_card_arrives_there(spelling):
    with pretended():
        tensor = SPELLINGS[spelling]()
        assert (tensor.device, tensor.is_cuda, tensor.cpu().is_cuda) == (torch.device("cuda", 0), True, False)
        assert not torch.ones(2).is_cuda


def test_cudas_counters_follow_the_allocator():
    with trace(plan=True, gpu="t4"):
        kept = torch.empty(100, device="cuda")
        torch.empty(GiB, dtype=torch.uint8, device="cuda")
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (512, GiB + 512)
        assert torch.cuda.memory_stats()["reserved_bytes.all.current"] == GiB + 2 * MiB
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        assert (torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info(kept.device)[1]) == (
            2 * MiB,
            CARDS["t4"].bytes,
        )


def test_torch_is_as_it_was_afterwards():
    def state():
        dropped = F.dropout(torch.ones(4, requires_grad=True))
        return torch.cuda.is_available(), torch.Generator, threading.Thread.start, type(dropped.grad_fn)

    before = state()
    planned(lambda: F.dropout(torch.ones(4, device="cuda")))
    assert state() == before
