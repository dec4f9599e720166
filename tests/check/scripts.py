"""Programs with commonly reported faults. FIXED switches each to its healthy form, and N sets its size."""

from typing import NamedTuple

PRELUDE = """\
import sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
N, FIXED = int(sys.argv[1]), sys.argv[2] == "fixed"
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
def update(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()
"""


class Script(NamedTuple):
    kind: str  # of its first finding, which names the line marked `# here`
    full: int  # an N at which it passes 8 GiB
    small: int  # one at which it can run for real
    body: str


SCRIPTS = {
    "attention over long inputs": Script("pairwise_tensor", 16384, 512, """
qkv = nn.Linear(256, 768).to(device)
optimizer = torch.optim.AdamW(qkv.parameters())
for step in range(10):
    q, k, v = qkv(torch.randn(2, N, 256, device=device)).view(2, N, 3, 8, 32).permute(2, 0, 3, 1, 4)
    if FIXED:
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
    else:
        out = (q @ k.mT / 8).softmax(-1) @ v  # here
    update(optimizer, out.mean())
"""),
    "huge logits under autocast": Script("activations", 32768, 64, """
from torch.utils.checkpoint import checkpoint
head = nn.Linear(128, 50257).cuda()
optimizer, scaler = torch.optim.SGD(head.parameters(), 0.1), torch.amp.GradScaler("cuda")
def loss_of(x, y):
    logits = head(x)  # here
    return F.cross_entropy(logits, y.to("cuda"))
for step in range(3):
    x, y = torch.randn(N, 128).pin_memory().cuda(non_blocking=True), torch.randint(50257, (N,))
    with torch.autocast("cuda", dtype=torch.float16):
        chunks = zip(x.chunk(16), y.chunk(16))
        loss = sum(checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks) if FIXED else loss_of(x, y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""),
    "hidden state never detached": Script("graph_growth", 20000, 30, """
rnn, hidden = nn.RNN(64, 256).to(device), None
step = 0
while step < N:
    out, hidden = rnn(torch.randn(2, 256, 64, device=device), hidden)  # here
    out.mean().backward(retain_graph=not FIXED)
    hidden, step = hidden.detach() if FIXED else hidden, step + 1
"""),
    "outputs collected with their graphs": Script("graph_growth", 3000, 30, """
model = nn.Sequential(nn.Linear(64, 8192), nn.ReLU(), nn.Linear(8192, 10)).to(device).eval()
outputs = []
with torch.set_grad_enabled(not FIXED):
    for (x,) in DataLoader(TensorDataset(torch.randn(N * 128, 64)), 128, num_workers=2, pin_memory=True):
        outputs.append(model(x.to(device)))  # here
print(torch.cat(outputs).shape)
"""),
    "accidental broadcasting": Script("pairwise_tensor", 60000, 1500, """
x, y, model = torch.randn(N, 8), torch.randn(N), nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(20):
    guess = model(x).squeeze(1) if FIXED else model(x)
    update(optimizer, ((guess - y) ** 2).mean())  # here
"""),
    "one backward for a whole epoch": Script("graph_growth", 5000, 30, """
model = nn.Sequential(nn.Linear(64, 4096), nn.Tanh(), nn.Linear(4096, 1)).to(device)
total = 0
for i in range(N):
    loss = model(torch.randn(256, 64).to(device)).mean()  # here
    if FIXED:
        loss.backward()
    total = total + (loss.item() if FIXED else loss)
if not FIXED:
    total.backward()
"""),
    "broadcasting inside a loss": Script("pairwise_tensor", 60000, 1500, """
x, y, model = torch.randn(N, 8).cuda(), torch.randn(N).cuda(), nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(20):
    loss = nn.MSELoss()(model(x), y[:, None] if FIXED else y)  # here
    update(optimizer, loss)
"""),
    "losses summed until a periodic backward": Script("graph_growth", 4000, 20, """
model = nn.Sequential(nn.Linear(64, 4096), nn.Tanh(), nn.Linear(4096, 1)).to(device)
optimizer, total, every = torch.optim.SGD(model.parameters(), 0.1), 0, N
for i in range(5 * N):
    loss = model(torch.randn(256, 64).to(device)).mean()  # here
    if i % 7 == 6:
        print("working")
    if FIXED:
        loss.backward()
    total = total + (loss.item() if FIXED else loss)
    if (i + 1) % every == 0:
        total = 0 if FIXED else total.backward() or 0
        optimizer.step()
"""),
    "a GAN that keeps every sample, or a pool of 20": Script("graph_growth", 3000, 15, """
make, judge, kept = nn.Linear(16, 4096).cuda(), nn.Linear(4096, 1).cuda(), []
optimizers = [torch.optim.Adam(model.parameters()) for model in (make, judge)]
for epoch in range(2):
    for step in range(N):
        fake = make(torch.randn(128, 16, device=device))  # here
        update(optimizers[1], judge(fake.detach()).mean())
        for weight in judge.parameters():
            weight.data.clamp_(-1, 1)
        update(optimizers[0], -judge(fake).mean())
        kept = [*kept[-19 * FIXED :], fake.detach()]
"""),
    "periodic validation with gradients": Script("grad_in_eval", 200000, 1000, """
model = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(512, 512), nn.ReLU()))).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(N // 100):
    update(optimizer, model.train()(torch.randn(32, 512, device=device)).mean())
    if (step + 1) % (N // 200) == 0:
        with torch.set_grad_enabled(not FIXED):
            for batch in range(3):
                out = model.eval()(torch.randn(N, 512, device=device))  # here
"""),
    "dense Adam on a large table": Script("dense_optimizer_state", 4000000, 40000, """
table = nn.Embedding(N, 128, sparse=FIXED).to(device)  # here
optimizer = (torch.optim.SparseAdam if FIXED else torch.optim.Adam)(table.parameters())
for step in range(10):
    update(optimizer, table(torch.randint(N, (512,), device=device)).square().mean())
"""),
    "flattened feature maps": Script("wide_layer", 256, 24, """
pool = nn.AdaptiveAvgPool2d(1) if FIXED else nn.Identity()
head = nn.Linear(32 if FIXED else 32 * N * N, 256)  # here
model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), pool, nn.Flatten(), head).to(device)
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    update(optimizer, model(torch.randn(4, 3, N, N).to(device)).mean())
"""),
    "one-hot inputs": Script("dense_input", 60000, 300, """
layer = (nn.Embedding(20000, 16) if FIXED else nn.Linear(20000, 16)).to(device)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
for step in range(8):
    ids = torch.randint(20000, (N,), device=device)
    update(optimizer, layer(ids if FIXED else F.one_hot(ids, 20000).float()).mean())  # here
"""),
    "frozen table on the device": Script("frozen_table", 8000000, 20000, """
vectors = torch.randn(N, 300)
table = nn.Embedding.from_pretrained(vectors)  # here
table, head = table if FIXED else table.to(device), nn.Linear(300, 2).to(device)
optimizer = torch.optim.Adam(head.parameters())
for step in range(8):
    update(optimizer, head(table(torch.randint(N, (64,)).to(table.weight.device)).to(device)).mean())
"""),
    "large batch of large images": Script("activations", 1024, 32, """
torch.set_default_device("cuda")
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Dropout())
optimizer, parts = torch.optim.SGD(model.parameters(), 0.1, 0.9), 8 if FIXED else 1
for step in range(2 * parts):
    model(torch.randn(32 // parts, 3, N, N)).mean().backward()  # here
    if (step + 1) % parts == 0:
        optimizer.step()
        optimizer.zero_grad()
"""),
    "a Lightning module that keeps its outputs": Script("graph_growth", 9000, 30, """
import pytorch_lightning as pl
class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = nn.Sequential(nn.Linear(16, 4096), nn.Tanh()), []
    def training_step(self, batch):
        out = self.layers(batch) + torch.zeros(1, device=self.device)  # here
        self.seen.append(out.mean().item() if FIXED else out)
        return out.mean()
    def validation_step(self, batch):
        self.log("score", self.layers(batch).mean())
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = pl.Trainer(accelerator="gpu", devices=1, max_epochs=1, logger=False, enable_progress_bar=False)
trainer.fit(Net(), DataLoader(torch.randn(N * 64, 16), 64), DataLoader(torch.randn(128, 16), 64))
"""),
}  # fmt: skip

FOREIGN = {
    "resnet": """
from transformers import ResNetConfig, ResNetForImageClassification
model = ResNetForImageClassification(ResNetConfig(num_labels=10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
for step in range(3):
    images, labels = torch.randn(N, 3, 128, 128).to(device), torch.randint(10, (N,)).to(device)
    update(optimizer, model(images, labels=labels).loss)
""",
    "gpt2": """
from transformers import GPT2Config, GPT2LMHeadModel
model = GPT2LMHeadModel(GPT2Config(n_layer=4)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    ids = torch.randint(50257, (N // 2, 256)).to(model.device)
    update(optimizer, model(ids, labels=ids).loss)
""",
}
