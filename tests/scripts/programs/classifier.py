"""Written for PyTorch, in the manner of its examples. `results` must not depend on the library."""

import io

import numpy as np
import torch
import torch.backends.cudnn as cudnn
import torch.nn.functional as F
import torch.utils.data.distributed
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data.dataloader import DataLoader
from torch.utils.data.dataset import Dataset
from torch.utils.data.sampler import BatchSampler, SequentialSampler

cudnn.benchmark = False
torch.backends.cuda.matmul.allow_tf32 = False
torch.set_float32_matmul_precision("highest")
torch.cuda.manual_seed_all(1)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
random = np.random.default_rng(0)


class Pictures(Dataset):
    def __init__(self, count):
        self.pixels = random.standard_normal((count, 1, 6, 6), "f")

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index], int(self.pixels[index].sum() > 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.head = nn.Linear(12, 2)

    @torch.jit.export
    def forward(self, x):
        x = x if torch.jit.is_scripting() else checkpoint(self.features, x, use_reentrant=False)
        return F.log_softmax(self.head(torch.flatten(x, 1)), dim=1)


model = Net().to(device)
for parameter in model.parameters():
    parameter.data.copy_(torch.from_numpy(random.uniform(-0.5, 0.5, parameter.shape)))
pictures = Pictures(5) + Pictures(6)
batches = BatchSampler(SequentialSampler(pictures), 4, drop_last=False)
loader = DataLoader(pictures, batch_sampler=batches)
optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler, scaler = StepLR(optimizer, step_size=1, gamma=0.7), torch.amp.GradScaler(device.type)
results = []
for _ in range(2):
    for data, target in loader:
        data, target = data.to(device, non_blocking=True), target.to(device)
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast(device_type=device.type, enabled=device.type == "cuda"):
            loss = F.nll_loss(model(data), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        results.append(loss.item())
    scheduler.step()

file, restored = io.BytesIO(), Net()
torch.save({"model": model.state_dict(), "scaler": scaler.state_dict()}, file)
file.seek(0)
restored.load_state_dict(torch.load(file, map_location=device, weights_only=True)["model"])
torch.testing.assert_close(restored(data), model(data))
