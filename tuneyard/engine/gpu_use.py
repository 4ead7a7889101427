"""Tells, by reading it, whether a user's own code may use a GPU. In doubt, it may."""

import re
import sys
from pathlib import Path

from tuneyard.core.usercode import imported_modules, source_files
from tuneyard.spec.search_spec import SearchSpec

_CPU_LIBRARIES = {
    *("numpy", "scipy", "pandas", "polars", "pyarrow", "sklearn", "statsmodels", "imblearn"),
    *("lightgbm", "xgboost", "catboost", "ray", "optuna", "mlflow", "joblib", "matplotlib"),
    *("click", "fire", "typer", "tqdm", "rich", "yaml", "psutil", "pydantic", "filelock"),
}
"""They use no GPU, or only when the code names one."""
_NAMES_A_GPU = re.compile(rb"cuda|gpu|torch|tensorflow|keras|\b(jax|flux)\b", re.IGNORECASE)
_RUNS_OTHER_CODE = re.compile(
    rb"subprocess|popen|spawn|import_module|runpy|ctypes"
    rb"|\b(system2?|exec[lvpe]*|source|include|require)\b ?[(\"']"
)
_BOOSTER = re.compile(rb"xgboost|lightgbm|catboost", re.IGNORECASE)
"""A setting alone moves these to a GPU, so they may use one if their settings come from outside."""
_READS_SETTINGS = re.compile(
    rb"environ|getenv|ENV\b|yaml|toml|configparser|json\.load|from ?(?i:json)"
)
_INTERPRETER = re.compile(r"python[\d.]*|Rscript|julia|node|ruby|perl")
"""A shell, `make` or a compiled program may start anything."""
_SOURCES = (".py", ".r", ".jl", ".js", ".rb", ".pl")
_SETTINGS_FILE = re.compile(r"[\w./-]{1,200}\.(?:json|ya?ml|toml|ini|cfg)\b")


def may_use_gpu(spec: SearchSpec, space_file: Path | None) -> bool:
    words = spec.code.command or []
    if _NAMES_A_GPU.search(f"{words} {spec.params}".encode()):
        return True
    if not (script := spec.code.script):
        return space_file is None or _file_may(space_file)  # A notebook has no file to read.
    folder = script.folder
    inside = filter(script.is_inside, script.files())
    sources = [file for file in inside if file.suffix.lower() in _SOURCES]
    arguments = words[1:] if _INTERPRETER.fullmatch(Path(words[0]).name) else words
    program = next((word for word in arguments if not word.startswith("-")), "")
    unread = folder / program not in sources
    return unread or _settings_may(" ".join(words), folder) or any(map(_file_may, sources))


def _file_may(file: Path) -> bool:
    is_python = file.suffix == ".py"
    if is_python and imported_modules(file) - _CPU_LIBRARIES - sys.stdlib_module_names:
        return True
    code = b"\n".join(map(Path.read_bytes, source_files(file) if is_python else [file]))
    if _NAMES_A_GPU.search(code) or _RUNS_OTHER_CODE.search(code):
        return True
    if _BOOSTER.search(code) and _READS_SETTINGS.search(code):
        return True
    return any(_settings_may(code.decode(errors="replace"), at) for at in (Path(), file.parent))


def _settings_may(text: str, folder: Path) -> bool:
    """Whether the text names a settings file that names a GPU."""
    files = (folder / name for name in _SETTINGS_FILE.findall(text))
    return any(file.is_file() and _NAMES_A_GPU.search(file.read_bytes()) for file in files)
