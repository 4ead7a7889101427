"""How well the scores early in a trial predict its end, in a search that pruned nothing.

python benchmarks/rungs.py DIR
"""

import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from tuneyard.store.folder import SearchFolder

state = SearchFolder(Path(sys.argv[1])).read_state()
spec = state.spec
whole = [trial for trial in state.trials.values() if trial.epoch == spec.last_evaluation]
sign = 1 if spec.mode == "min" else -1
costs = np.array([[sign * row[spec.metric] for row in trial.history] for trial in whole])
so_far = np.minimum.accumulate(costs, axis=1)
final, kept = so_far[:, -1], -(-len(whole) // spec.reduction_factor)
print(
    f"{len(whole)} trials; {spec.metric} from {sign * final.min():.4f} to {sign * final.max():.4f}"
)
print(f"share  Spearman  lost by keeping the best {kept}")
for done, early in enumerate(so_far.T[:-1], 1):
    lost = final[np.argsort(early)[:kept]].min() - final.min()
    print(f"{done / spec.last_evaluation:5.2f}  {spearmanr(early, final)[0]:8.2f}  {lost:.4f}")
