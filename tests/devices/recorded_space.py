"""The recording transformer, for a cluster with logical GPUs. The CPU stands in for them."""

import ray
from recording import Recording

from tuneyard import SearchSpace, TransformerTrainable
from tuneyard.models.transformer.family import TransformerFamily

if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
    import torch

    from tuneyard.models.transformer import hardware

    hardware.pick_device = lambda gpus, index: torch.device("cpu")


class Trusting(TransformerFamily):
    def gpu_problem(self, gpus):
        return None


class AnyGpu(TransformerTrainable):
    model_family = Trusting()


SPACE = SearchSpace(
    trainable=AnyGpu,
    model=Recording,
    params={"lr": 2e-3, "batch_size": 31, "log": "", "fault": "none", "fault_after": 8},
    schedule="grid",
    stop=2,
    checkpoint_freq=1,
    precision="fp32",
    mlflow="off",
)
