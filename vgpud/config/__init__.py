"""The daemon's settings. Flags override VGPUD_* variables, which override the TOML file."""

from __future__ import annotations

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from vgpud import paths
from vgpud.core.units import quoted
from vgpud.errors import UsageError
from vgpud.simulation.profiles import MOST_CARDS, PROFILES

LARGEST_FILE_BYTES = 1 << 20


class Address(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class SimulatorConfig(Struct, frozen=True):
    profile: str = "default"
    cards: int = 1


class Config(Struct, frozen=True):
    version: int = 1
    state_dir: Path = field(default_factory=paths.default_state_dir)
    run_dir: Path = field(default_factory=paths.default_run_dir)
    listen: Address = Address("127.0.0.1", 9394)
    log_level: str = "info"
    simulate: bool = False
    simulator: SimulatorConfig = SimulatorConfig()


class Key(NamedTuple):
    accepted: str
    parse: Callable[[Any], object]
    """Takes a TOML value or a variable's text. Raises ValueError or TypeError if it is wrong."""


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError
    return value.strip()


def _one_of(*choices: str) -> Key:
    def parse(value: object) -> str:
        return choices[choices.index(_text(value).lower())]

    return Key(f"{', '.join(choices[:-1])} or {choices[-1]}", parse)


def _whole(least: int, most: int) -> Key:
    def parse(value: object) -> int:
        number = value if type(value) is int else int(_text(value))
        if not least <= number <= most:
            raise ValueError
        return number

    return Key(str(least) if least == most else f"a whole number from {least} to {most}", parse)


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError
    return word in ("true", "yes", "on", "1")


def _address(value: object) -> Address:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):(\d{1,5})", _text(value), re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError
    return Address((match[1] or match[2] or "0.0.0.0").lower(), int(match[3]))


def _path(value: object) -> Path:
    try:
        return Path(_text(value)).expanduser()
    except RuntimeError:
        raise ValueError from None


KEYS = {
    "version": _whole(1, 1),
    "state_dir": Key("a directory's path, such as /var/lib/vgpud", _path),
    "run_dir": Key("a directory's path, such as /run/vgpud", _path),
    "listen": Key("HOST:PORT, such as 127.0.0.1:9394", _address),
    "log_level": _one_of("debug", "info", "warning", "error"),
    "simulate": Key("true or false", _switch),
    "simulator.profile": _one_of(*PROFILES),
    "simulator.cards": _whole(1, MOST_CARDS),
}


def variable_for(key: str) -> str:
    return "VGPUD_" + key.upper().replace(".", "_")


def load(file: Path | None, variables: Mapping[str, str], flags: Mapping[str, object]) -> Config:
    """`flags` is keyed as the file is; None stands for a flag that was not given."""
    values = _from_file(file) if file else {}
    for key in KEYS:
        # VGPUD_VERSION is what an image or an installer would call the release.
        if key != "version" and (text := variables.get(variable_for(key))):
            values[key] = _parse(key, text, variable_for(key), Path.cwd)
        if flags.get(key) is not None:
            values[key] = _parse(key, flags[key], "--" + key.replace("_", "-"), Path.cwd)
    tree: dict[str, Any] = {}
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        (tree.setdefault(table, {}) if table else tree)[name] = value
    return msgspec.convert(tree, Config)


def _parse(key: str, value: object, origin: str, base: Callable[[], Path]) -> object:
    try:
        parsed = KEYS[key].parse(value)
    except (ValueError, TypeError):
        raise UsageError(
            f"{origin}: {quoted(value)} is not accepted: use {KEYS[key].accepted}"
        ) from None
    return base() / parsed if isinstance(parsed, Path) and not parsed.is_absolute() else parsed


def _from_file(file: Path) -> dict[str, object]:
    values = {}
    for key, value in _flatten(_read(file)):
        if key not in KEYS:
            close = difflib.get_close_matches(key.lower(), KEYS, n=1)
            guess = f" (did you mean {close[0]}?)" if close else ""
            raise UsageError(
                f"{file}: unknown key {quoted(key)}{guess}: the keys are {', '.join(KEYS)}"
            )
        values[key] = _parse(key, value, f"{file}: {key}", lambda: file.absolute().parent)
    return values


def _flatten(document: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    tables = {key.partition(".")[0] for key in KEYS if "." in key}
    for name, value in document.items():
        if name in tables and isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def _read(file: Path) -> dict[str, object]:
    try:
        with file.open("rb") as stream:
            content = stream.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read the config {file}: {error.strerror}") from None
    if len(content) > LARGEST_FILE_BYTES:
        raise UsageError(f"{file} is over 1 MiB, which is the most for a config")
    text = _decode(file, content)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        line = f" in {quoted(text.split(chr(10))[int(at[1]) - 1].strip())}" if at else ""
        raise UsageError(
            f'{file} is not valid TOML: {error}{line}: write each setting as key = "value"'
        ) from None


def _decode(file: Path, content: bytes) -> str:
    """Editors on Windows save with a byte order mark, CRLF, or as UTF-16."""
    marks = (
        (codecs.BOM_UTF32_LE, "utf-32"),
        (codecs.BOM_UTF32_BE, "utf-32"),
        (codecs.BOM_UTF16_LE, "utf-16"),
        (codecs.BOM_UTF16_BE, "utf-16"),
    )
    encoding = next((name for mark, name in marks if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}: line {line} is not UTF-8: save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text: save the file as UTF-8")
    return re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a")
