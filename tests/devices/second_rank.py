"""The second of two gloo processes."""

from tuneyard.core.family import WorkerContext

HOST = "127.0.0.1"
_trainer = None


def seated(data, model, rank):
    from tuneyard.trainables.worker_group import rank_trainer

    return rank_trainer(WorkerContext(data, model, nodes=2), rank)


def join(data, model, place):
    from tuneyard.models.transformer import parallel

    global _trainer
    parallel.leave()
    _trainer = seated(data, model, 1)
    _trainer.join(parallel.connect_store(place), HOST)


def follow():
    _trainer.follow()
