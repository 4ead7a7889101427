"""The walk as a program: LR SEED CHECKPOINT TRIAL_DIR LOG PAUSE [ORDER]."""

import json
import random
import sys
import time
from pathlib import Path

lr, seed, folder, own, log, pause, *order = sys.argv[1:]
saved = Path(folder, "position")
done, position = json.loads(saved.read_text()) if saved.exists() else (0, 1.0)
for epoch in range(done + 1, 7):
    if log:
        with Path(log).open("a") as file:
            file.write(f"{seed} {epoch}\n")
    time.sleep(float(pause))
    position += random.Random(f"{seed}/{epoch}").gauss(0, 0.02) - float(lr) * position
    with Path(own, "steps.txt").open("a") as steps:
        steps.write(f"{position}\n")
    if order == ["print first"]:
        print(f"val_loss={position**2!r}")
    saved.write_text(json.dumps([epoch, position]))
    if not order:
        print(f"val_loss={position**2!r}")
