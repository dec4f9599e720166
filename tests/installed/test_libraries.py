"""`oomkit check` on a short script for each library that the manual names. The expected sizes are arithmetic."""

import hashlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from oomkit.cli import main

MiB = 2**20
MLP = """\
import torch
from torch import nn
model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
batches = torch.utils.data.DataLoader(torch.randn(4000, 4096), 4)
"""
GPT2 = """\
import torch, transformers as t
model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=2, n_embd=1024, n_head=8, vocab_size=1024, n_positions=64))
"""
GPT2_LOOP = """\
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
for step in range(1000):
    ids = torch.randint(1024, (2, 16), device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
MLP_BYTES, GPT2_BYTES, LORA_BYTES, RESNET_BYTES = 256 * MiB, 4 * 26_308_608, 2 * 64 * 4096 * 4, 4 * 11_689_512

# Each script, the bytes of its weights, and those of the weights that Adam trains.
SCRIPTS = {
    "transformers": (GPT2 + """\
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(16))] * 4000
t.Trainer(model, t.TrainingArguments("out", eval_strategy="epoch"), train_dataset=rows, eval_dataset=rows).train()
""", GPT2_BYTES, GPT2_BYTES),
    "device_map": (GPT2 + """\
model.save_pretrained("saved")
model = t.AutoModelForCausalLM.from_pretrained("saved", device_map="auto").train()
assert model.device.type == "cuda"
""" + GPT2_LOOP, GPT2_BYTES, GPT2_BYTES),
    "peft": (GPT2 + """\
import peft
model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["c_attn"], fan_in_fan_out=True)).cuda()
""" + GPT2_LOOP, GPT2_BYTES + LORA_BYTES, LORA_BYTES),
    "accelerate": (MLP + """\
import accelerate
accelerator = accelerate.Accelerator(gradient_accumulation_steps=64)
model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches)
for batch in batches:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
""", MLP_BYTES, MLP_BYTES),
    "Fabric": (MLP + """\
import lightning
fabric = lightning.Fabric(accelerator="cuda", devices=1, precision="bf16-mixed")
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
for batch in fabric.setup_dataloaders(batches):
    fabric.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
""", MLP_BYTES, MLP_BYTES),
    "lightning": (MLP + """\
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
lightning.Trainer(max_epochs=100).fit(Task(), batches)
""", MLP_BYTES, MLP_BYTES),
    "torchvision": ("""\
import torch, torchvision
model = torchvision.models.resnet18().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    model(torch.randn(2, 3, 32, 32, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
""", RESNET_BYTES, RESNET_BYTES),
}  # fmt: skip


@pytest.mark.parametrize("library", SCRIPTS)
def test_a_librarys_training_loop_is_planned_with_its_weights_and_moments(check, library):
    source, weights, trained = SCRIPTS[library]
    report = check("--gpu", "a100-80", source=source)
    assert report["status"] == "ok", report["output"]
    owners = report["memory"]["by_owner"]
    assert owners["weights"] == pytest.approx(weights, rel=0.01)
    assert owners["optimizer state"] == pytest.approx(2 * trained, rel=0.01)
    assert {path.name for path in Path().iterdir()} == {"script.py", "report.json"}


def test_a_rank_of_fsdp_holds_its_share_of_the_moments(check):
    source = """\
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl")
for part in (*model, model):
    fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())
for batch in batches:
    model(batch.cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    report = check("--gpu", "t4", "--nproc", "4", source=MLP + source)
    assert report["status"] == "ok", report["output"]
    assert report["memory"]["by_owner"]["optimizer state"] == pytest.approx(2 * MLP_BYTES / 4, rel=0.01)


def test_generate_is_projected_to_its_last_token(check):
    source = """\
import torch, transformers
config = transformers.LlamaConfig(num_hidden_layers=2, hidden_size=1024, intermediate_size=64, vocab_size=64)
model = transformers.LlamaForCausalLM(config).cuda().eval()
model.generate(torch.ones(512, 4, dtype=torch.long).cuda(), max_new_tokens=2044)
"""
    report, cache = check("--budget", "8GiB", source=source), 2 * 2 * 512 * 2048 * 1024 * 4
    assert cache < report["memory"]["peak_tensor_bytes"] < 1.3 * cache, report["output"]
    assert "cache_implementation" in report["findings"][0]["fix"]


def test_generated_texts_have_their_greatest_length(check):
    source = """\
texts = model.cuda().generate(torch.ones(2, 4, dtype=torch.long).cuda(), max_new_tokens=5000, eos_token_id=[0, 5])
assert texts.shape == (2, 5004) and not torch.isin(texts, torch.tensor([0, 5]).cuda()).any()
"""
    report = check("--gpu", "t4", source=GPT2.replace("n_positions=64", "n_positions=8192") + source)
    assert report["status"] == "ok", report["output"]


def test_what_datasets_maps_in_a_plan_does_not_reach_the_real_run(check):
    Path("rows.csv").write_text("seed\n1\n2\n")
    source = """\
import datasets, torch
spread = lambda row: {"spread": (torch.ones(512, 512) * torch.arange(512) * row["seed"]).std().item()}
print(min(datasets.load_dataset("csv", data_files="rows.csv")["train"].map(spread)["spread"]) > 100)
"""
    report = check("--budget", "1GiB", "--show-output", source=source)
    assert report["status"] == "ok" and "False" in report["output"], report["output"]
    assert subprocess.run([sys.executable, "script.py"], capture_output=True, text=True).stdout == "True\n"


def test_layers_that_accelerate_offloads_come_to_the_card_one_at_a_time(check):
    source = "import accelerate\nwith torch.no_grad():\n    accelerate.cpu_offload(model, 0)(torch.ones(4096).cuda())"
    report = check("--gpu", "t4", source=MLP + source)
    assert report["memory"]["peak_tensor_bytes"] == pytest.approx(MLP_BYTES / 4, rel=0.01), report["output"]


def test_nothing_is_pushed_to_the_hub(check, monkeypatch):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return super().parse_request()

    source = """\
import huggingface_hub, tokenizers
tokenizers.Tokenizer(tokenizers.models.BPE()).save("../tokens.json")
tokenizers.Tokenizer.from_file("../tokens.json")
data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 16
options = t.TrainingArguments("../out", save_steps=1, save_total_limit=1, push_to_hub=True, hub_model_id="a/b")
trainer = t.Trainer(model, options, train_dataset=data)
trainer.train(), trainer.push_to_hub()
t.AutoModelForCausalLM.from_pretrained("../out").push_to_hub("a/c")
huggingface_hub.upload_file(path_or_fileobj="script.py", path_in_repo="script.py", repo_id="a/d")
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        report = check("--budget", "8GiB", source=GPT2 + source)
        server.shutdown()
    assert report["status"] == "ok", report["output"]
    assert {"upload_folder a/b", "create_commit a/c", "upload_file a/d"} <= set(report["held_back"]["uploads"])
    assert [line for line in requests if not line.startswith((b"GET", b"HEAD"))] == []
    assert not Path("../out").exists() and not Path("../tokens.json").exists()


def test_a_plan_downloads_only_the_headers_of_weights_and_leaves_nothing_false_in_the_cache(check, monkeypatch):
    subprocess.run([sys.executable, "-c", GPT2 + "model.save_pretrained('hub')"], check=True)
    sent = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = Path("hub", self.path.rpartition("/")[2])
            content = file.read_bytes() if file.is_file() else b""
            part = content[: int(self.headers.get("Range", f"-{len(content)}").partition("-")[2]) + 1]
            self.send_response(404 if not content else 206 if "Range" in self.headers else 200)
            headers = {"X-Repo-Commit": "c" * 40, "Content-Length": len(part)}
            headers |= {"ETag": hashlib.sha256(content).hexdigest()} if content else {"X-Error-Code": "EntryNotFound"}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return part

        def do_GET(self):
            sent.append(self.wfile.write(self.do_HEAD()))

    load = "import transformers\nmodel = transformers.AutoModelForCausalLM.from_pretrained('a/b')\n"
    same = "assert model.lm_head.weight.equal(type(model).from_pretrained('hub').lm_head.weight)"
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        report, planned = check("--budget", "8GiB", source=load + "model.cuda()"), sum(sent)
        subprocess.run([sys.executable, "-c", load + same], check=True)
        server.shutdown()
    assert report["held_back"]["weights"] == ["a/b/model.safetensors"], report["output"]
    assert report["memory"]["peak_tensor_bytes"] == pytest.approx(GPT2_BYTES, rel=0.01)
    assert planned < MiB and sum(sent) > GPT2_BYTES


def test_weights_of_four_bits_take_an_eighth_and_their_optimizer_a_quarter(check):
    source = """\
import torch, bitsandbytes as bnb
model = torch.nn.Sequential(torch.nn.Linear(4096, 4096, bias=False), bnb.nn.Linear4bit(4096, 32768, bias=False)).cuda()
optimizer = bnb.optim.AdamW8bit(model[0].parameters())
for step in range(1000):
    model(torch.ones(2, 4096).cuda()).sum().backward()
    optimizer.step()
"""
    report = check("--gpu", "t4", source=source)
    assert report["status"] == "ok", report["output"]
    owners = report["memory"]["by_owner"]
    assert owners["weights"] == pytest.approx(128 * MiB, rel=0.1)
    assert owners["optimizer state"] == pytest.approx(32 * MiB, rel=0.05)


@pytest.mark.parametrize(("rows", "mebibytes"), [(1, 0), (2048, 256 + 16 + 128)])
def test_a_four_bit_product_over_many_rows_dequantizes_its_weight(check, rows, mebibytes):
    source = f"""\
import torch, bitsandbytes as bnb
layer = bnb.nn.Linear4bit(4096, 32768, bias=False, compute_dtype=torch.float16).cuda()
with torch.no_grad():
    layer(torch.ones({rows}, 4096, dtype=torch.float16, device="cuda"))
"""
    held = check("--gpu", "t4", source=source)["memory"]["by_phase"]["inference"]
    assert held == pytest.approx((66 + mebibytes) * MiB, rel=0.05)


def test_a_triton_launch_is_skipped(check):
    source = """\
import torch, triton, triton.language as tl
@triton.jit
def fill(values):
    tl.store(values + tl.program_id(0), 1.0)
fill[(2**28,)](torch.empty(2**28, device="cuda"))
"""
    report = check("--gpu", "t4", source=source)
    assert report["status"] == "ok" and report["memory"]["peak_tensor_bytes"] == 1024 * MiB, report["output"]


def test_the_steps_of_a_diffusion_pipeline_are_cut(check):
    source = """\
import diffusers
blocks = dict(block_out_channels=[32], down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
unet, calls = diffusers.UNet2DModel(64, layers_per_block=6, **blocks), []
unet.register_forward_hook(lambda *_: calls.append(1))
images = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).to("cuda")(batch_size=8).images
assert len(images) == 8 and len(calls) < 50
"""
    report = check("--gpu", "t4", source=source)
    assert report["status"] == "ok", report["output"]


def test_tensorboard_gets_the_scores():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert main(["train", "case=latent_space", "size=smoke", "logger=tensorboard", "out=run"]) == 0
    assert "val_auc" in EventAccumulator("run/tensorboard/version_0").Reload().Tags()["scalars"]
