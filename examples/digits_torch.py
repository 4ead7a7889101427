"""The PyTorch model of the three torch_*.py examples. It knows nothing of Ray or Tuneyard."""

from pathlib import Path

import torch
from digits import load_split
from torch import nn


class Classifier:
    """One hidden layer on scikit-learn's digits. It draws from torch's global generator only."""

    def __init__(self, lr: float, width: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        train_x, train_y, val_x, val_y = (torch.tensor(one, device=device) for one in load_split())
        self.train_x, self.train_y = train_x.float(), train_y
        self.val_x, self.val_y = val_x.float(), val_y
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr, momentum=0.9)
        self.lr, self.epoch = lr, 0

    def train_epoch(self) -> dict[str, float]:
        for rows in torch.randperm(len(self.train_y)).split(16):
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.net(self.train_x[rows]), self.train_y[rows]).backward()
            self.optimizer.step()
        self.epoch += 1
        with torch.no_grad():
            logits = self.net(self.val_x)
        return {
            "val_loss": nn.functional.cross_entropy(logits, self.val_y).item(),
            "val_accuracy": (logits.argmax(dim=1) == self.val_y).float().mean().item(),
        }

    def save(self, folder: str) -> None:
        state = {"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state | {"epoch": self.epoch}, Path(folder, "model.pt"))

    def load(self, folder: str) -> None:
        state = torch.load(Path(folder, "model.pt"), map_location="cpu")
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        # The optimizer's state includes its learning rate, which PBT may have changed since.
        self.optimizer.param_groups[0]["lr"] = self.lr
        self.epoch = state["epoch"]
