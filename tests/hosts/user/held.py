"""The walk, without pruning, which waits at the gate before its sixth epoch."""

import gate
import walk

import tuneyard


class Held(walk.Walk):
    def step(self):
        if self.iteration == 5:
            gate.wait(int(self.trial_id.removeprefix("trial_")))
        return super().step()


SPACE = tuneyard.SearchSpace(
    trainable=Held,
    params=walk.SPACE.params | {"pause": 0.05},
    metric="val_loss",
    schedule="random",
    sampler="random",
    checkpoint_freq=2,
)
