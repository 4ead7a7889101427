"""A program that nears the mean of a file's numbers: FILE LR TRIAL CHECKPOINT."""

import json
import sys
from pathlib import Path
from statistics import mean

import gate

file, lr, trial, checkpoint = sys.argv[1:]
target = mean(map(float, Path(file).read_text().split()))
saved = Path(checkpoint, "position")
done, position = json.loads(saved.read_text()) if saved.exists() else (0, 0.0)
for epoch in range(done + 1, 7):
    if epoch == 4:
        gate.wait(int(trial))
    position += float(lr) * (target - position)
    saved.write_text(json.dumps([epoch, position]))
    print(f"epoch={epoch} val_loss={abs(target - position)!r}")
