"""A script: a command line with placeholders, which stands in a space for its Trainable."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from tuneyard.core.domains import identity
from tuneyard.core.usercode import source_files

OWN_PLACEHOLDERS = "checkpoint", "config", "seed", "trial", "trial_dir"
"""Tuneyard fills these, unless a flag gives values to one. `checkpoint` is always Tuneyard's."""

_NAME = r"[A-Za-z_]\w*"
_DOTTED = rf"{_NAME}(?:\.\w+)*"
OPTION = re.compile(r"\{(--[A-Za-z_][\w.-]*)\}")
_PLACEHOLDER = re.compile(
    rf"\{{(?P<text>\{{(?:{_DOTTED}|--[\w.-]+)\}})\}}"
    rf"|\{{(?P<name>{_NAME}|(?<!\$\{{){_DOTTED}|--[A-Za-z_][\w.-]*)\}}"
)
"""`{{name}}` stands for the text `{name}`. `${a.b}` is Hydra's, and is left alone."""

_SOURCES = ".py", ".r", ".jl", ".js", ".rb", ".pl", ".sh"
_SETTINGS = ".yaml", ".yml", ".toml", ".ini", ".cfg", ".json"
_SETTINGS_WORD = re.compile(r"config|cfg|setting|param|\b(conf|args)\b")
_OUTPUT_WORD = re.compile(r"\b(out|output|save|best|log|dump|write|export)\b")
_DEFAULT_FILE = re.compile(
    r"""(?:["'](--[\w-]+)["'][^()]*?)?default *= *(?:Path\()?["']([\w./-]+)["']"""
)
_HYDRA_FOLDER = re.compile(r"""config_path *= *["']([\w./-]+)["']""")

_HYDRA_FILE = re.compile(r"""config_name *= *["']([\w.-]+?)(?:\.yaml)?["']""")


@dataclass(frozen=True)
class Script:
    words: list[str]
    """Its command, split into arguments, with the placeholders still in them."""
    folder: Path
    """Where it runs."""
    spellings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By hyperparameter: how each listed value was typed."""
    drawn: frozenset[str] = frozenset()
    """The hyperparameters that are drawn from a range."""

    @property
    def placeholders(self) -> list[str]:
        """Their names, spelled as flags are."""
        found = (match["name"] for word in self.words for match in _PLACEHOLDER.finditer(word))
        return list(dict.fromkeys(map(_flag_name, filter(None, found))))

    def settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """A drawn 64.0 is shown as 64, and so the program gets 64."""
        whole = (name for name in self.drawn if config.get(name, 0.5) % 1 == 0)
        return {**config, **{name: int(config[name]) for name in whole}}

    def arguments(self, values: Mapping[str, Any]) -> list[str]:
        def filled(match: re.Match[str]) -> str:
            return match["text"] or self._text(match["name"], values[match["name"]])

        arguments = []
        for word in self.words:
            option = OPTION.fullmatch(word)
            arguments += (
                self._option(option[1], values) if option else [_PLACEHOLDER.sub(filled, word)]
            )
        return arguments

    def _option(self, option: str, values: Mapping[str, Any]) -> list[str]:
        value = values[name := _flag_name(option)]
        if value is None or isinstance(value, bool):
            return [option] if value else []
        if isinstance(value, list):
            return [option, *(self._text(name, item) for item in value)]
        text = self._text(name, value)
        # On its own, argparse would take -1e-3 for another option.
        return [f"{option}={text}"] if text.startswith("-") else [option, text]

    def _text(self, name: str, value: Any) -> str:
        typed = self.spellings.get(name, {})
        return value if isinstance(value, str) else typed.get(identity(value), json.dumps(value))

    def files(self) -> list[Path]:
        """Those that the command names, that its shell scripts run, and that its Python imports.

        Also the settings files that its Python names as defaults.
        """
        files = self._named(self.words)
        for shell in [file for file in files if file.suffix == ".sh"]:
            words = re.findall(r"[\w./=-]+", shell.read_text(errors="replace"))
            files += [file for file in self._named(words) if file.suffix.lower() in _SOURCES]
        for source in [file for file in files if file.suffix == ".py"]:
            files += filter(self.is_inside, self._default_settings(source))
        return list(dict.fromkeys(files))

    def _default_settings(self, source: Path) -> Iterator[Path]:
        """An option's default file, and the files in Hydra's folder."""
        text = source.read_text(errors="replace")
        defaults = [name for option, name in _DEFAULT_FILE.findall(text) if _is_input(option, name)]
        yield from filter(is_settings, self._named(defaults))
        for name in _HYDRA_FOLDER.findall(text) if "hydra" in text else ():
            folder = (source.parent / name).resolve()
            if self.folder.is_relative_to(folder):  # It holds outputs and other files too.
                found = [one for one in folder.glob("*.yaml") if _sounds_like_settings(one.name)]
                found += [folder / f"{stem}.yaml" for stem in _HYDRA_FILE.findall(text)]
            else:
                found = list(folder.rglob("*.yaml"))
            yield from filter(Path.is_file, sorted(found))

    def _named(self, words: list[str]) -> list[Path]:
        files = []
        for before, word in zip(["", *words], words, strict=False):
            module, root = word.replace(".", "/"), self.folder if before == "-m" else None
            names = [f"{module}.py", f"{module}/__main__.py"] if root else [word.rpartition("=")[2]]
            for name in names:
                with suppress(OSError):  # A word may be too long for a file's name.
                    if (path := self.folder / name).is_file():
                        files += source_files(path, root) if path.suffix == ".py" else [path]
        return files

    def is_inside(self, file: Path) -> bool:
        return file.resolve().is_relative_to(self.folder)

    def program_files(self) -> list[Path]:
        """Those of its files that hold code or settings. Any other may be one that it writes to."""
        data = set(self._json_data())
        program = self.folder / self.words[0]
        return [
            file
            for file in self.files()
            if file.suffix.lower() in _SOURCES
            or (is_settings(file) and file not in data)
            or (file == program and self.is_inside(file.parent) and not file.is_symlink())
        ]

    def _json_data(self) -> Iterator[Path]:
        """The JSON files in the command that neither a name nor an option marks as settings."""
        for before, word in pairwise(self.words):
            option = before if before.startswith("-") and "=" not in before + word else ""
            joined, _, name = word.rpartition("=")
            if name.lower().endswith(".json") and not _is_input(option or joined, name):
                yield self.folder / name


def _is_input(option: str, name: str) -> bool:
    """Whether the option, or else the file's name, marks it as settings that the program reads."""
    return _sounds_like_settings(option) or _sounds_like_settings(f"{option} {name}")


def _sounds_like_settings(text: str) -> bool:
    words = " ".join(re.findall("[a-z]+", text.lower()))
    return bool(_SETTINGS_WORD.search(words)) and not _OUTPUT_WORD.search(words)


def is_settings(file: Path) -> bool:
    return file.suffix.lower() in _SETTINGS


def _flag_name(placeholder: str) -> str:
    return placeholder.removeprefix("--").replace("-", "_")
