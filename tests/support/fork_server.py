"""A process that imports the libraries once, and forks in the place of new Python processes.

`pytest --fork-server` starts it, and `site/stand_in.py` says which processes it serves. A fork has
the arguments, variables, folder and standard streams of the process that asked. It has imported
nothing of Tuneyard's. The server ends, and kills its forks, when its standard input closes.
"""

import atexit
import gc
import importlib
import logging
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from stand_in import import_settings

SETTINGS = {
    # The libraries read these as they are imported. Tuneyard would have set them by then.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "OMP_NUM_THREADS": "1",
}
LIBRARIES = """
ray.tune ray._private.workers.default_worker ray.dashboard.agent ray.dashboard.http_server_agent
ray.dag pydantic.v1 pandas pyarrow.csv pyarrow.json pyarrow.parquet scipy.stats sklearn.ensemble
sklearn.linear_model lightgbm optuna.importance plotly.graph_objects rich.table rich.live jinja2
fire boto3 mlflow.pyfunc mlflow.store.model_registry.sqlalchemy_store
torch._dynamo transformers.modeling_utils transformers.models.auto.modeling_auto
transformers.models.auto.tokenization_auto transformers.models.bert.modeling_bert
jax.experimental.pallas.ops.tpu.splash_attention tensorflow
"""
FRAMEWORKS = ("torch", "transformers", "jax", "tensorflow")
"""Tuneyard and Ray look for these in `sys.modules`, so a fork sees none until it imports it."""


class SetAside:
    """Takes the frameworks out of `sys.modules`, and puts each back when it is imported."""

    def __init__(self):
        self._modules = {framework: {} for framework in FRAMEWORKS}
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in FRAMEWORKS:
                self._modules[package][name] = sys.modules.pop(name)

    def find_spec(self, name, path=None, target=None):
        if name not in self._modules or not (spec := PathFinder.find_spec(name)):
            return None
        if spec.origin == self._modules[name][name].__file__:  # Else it is a user's namesake.
            spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        sys.modules.update(self._modules.pop(module.__name__))


def import_libraries():
    # TensorFlow imports this if it can, which would fix the backend of Keras for every fork.
    sys.modules["keras.src.optimizers"] = None
    for name in LIBRARIES.split():
        importlib.import_module(name)
    del sys.modules["keras.src.optimizers"]
    assert "keras" not in sys.modules

    # Much of Ray's agent and of MLflow's store is imported only on first use.
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from ray.dashboard import utils

    logging.disable(logging.INFO)
    utils.get_all_modules(utils.DashboardAgentModule)
    with tempfile.TemporaryDirectory() as folder:
        SqlAlchemyStore(f"sqlite:///{folder}/mlflow.db", folder).engine.dispose()
    logging.disable(logging.NOTSET)
    sys.meta_path.insert(0, SetAside())
    gc.freeze()


def serve(listener, settings):
    """Returns in each fork, with its request. The server itself never returns."""
    forks = {}  # By a descriptor that is readable once the fork has ended: its pid and stand-in.
    while True:
        waiting = [stand_in for _, stand_in in forks.values() if stand_in.fileno() >= 0]
        ready = select.select([sys.stdin, listener, *forks, *waiting], [], [])[0]
        for ended, (pid, stand_in) in list(forks.items()):
            if ended in ready:
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with suppress(OSError), stand_in:
                    stand_in.send(b"%d" % code)
                os.close(ended)
                del forks[ended]
            elif stand_in in ready or sys.stdin in ready:
                os.kill(pid, signal.SIGKILL)
                stand_in.close()
        if sys.stdin in ready:
            os._exit(0)
        if listener not in ready:
            continue
        stand_in = listener.accept()[0]
        message, streams, *_ = socket.recv_fds(stand_in, 2**18, 3)
        request = marshal.loads(message) if message else None
        if not (request and request["import_settings"].items() <= settings.items()):
            stand_in.close()
        elif pid := os.fork():
            forks[os.pidfd_open(pid)] = pid, stand_in
            with suppress(OSError):
                stand_in.send(b"%d" % pid)
        else:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for descriptor in [*streams, *forks]:
                os.close(descriptor)
            for connection in [listener, stand_in, *(other for _, other in forks.values())]:
                connection.close()
            return request
        for stream in streams:
            os.close(stream)


def become(request, added_path, added_variables):
    """Makes this fork what the process that asked would have been."""
    import numpy as np

    os.setsid()  # Ray may kill a worker's whole group.
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(added_variables | request["environ"])
    sys.argv, sys.orig_argv = request["argv"], request["orig_argv"]
    sys.path[:] = added_path + request["path"]
    sys.path_importer_cache.clear()
    tempfile.tempdir = None
    np.random.seed()
    runpy.run_path(request["site_file"])


def run(request):
    """Runs the file, `-c` or `-m`, as Python would."""
    first = sys.argv[0]
    given = sys.orig_argv[-len(sys.argv)]
    if not request["safe_path"]:
        folders = {"-c": "", "-m": request["cwd"]}
        sys.path.insert(0, folders.get(first, str(Path(first).resolve().parent)))
    if first == "-c":
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(given, vars(main))
    elif first == "-m":
        runpy.run_module(given, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


def exit_status(request):
    try:
        run(request)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def main():
    os.environ.update(SETTINGS)
    settings, path, variables = import_settings(), list(sys.path), dict(os.environ)
    import_libraries()
    added_path = [entry for entry in sys.path if entry not in path]
    added_variables = {name: os.environ[name] for name in os.environ.keys() - variables}
    request = serve(socket.socket(fileno=int(sys.argv[1])), settings)
    become(request, added_path, added_variables)
    status = exit_status(request)
    # Python's own exit, less the second that it would spend on freeing the libraries.
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
