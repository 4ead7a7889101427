"""A plain PyTorch program, with no import of Ray or Tuneyard. It reports by printing.

python tune_main.py script \
    "python examples/torch_script.py --lr {lr} --seed {seed} --checkpoint {checkpoint}" \
    --lr 'loguniform(1e-3,0.3)' --metric val_loss --schedule asha --trials 8
"""

import argparse
import json
from pathlib import Path

import torch
from digits_torch import Classifier

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=18)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", required=True, help="A folder to save in and resume from.")
args = parser.parse_args()

Path(args.checkpoint).mkdir(parents=True, exist_ok=True)
torch.manual_seed(args.seed)
model = Classifier(args.lr, args.width)
if Path(args.checkpoint, "model.pt").exists():
    model.load(args.checkpoint)
while model.epoch < args.epochs:
    torch.manual_seed(args.seed + model.epoch + 1)  # So that a resumed run shuffles alike.
    metrics = model.train_epoch()
    model.save(args.checkpoint)
    print(json.dumps({"epoch": model.epoch, **metrics}))
