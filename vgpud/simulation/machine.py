"""A simulated machine: one file that every process on its cards maps."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from vgpud import paths
from vgpud.core.environment import Environment
from vgpud.errors import VgpudError
from vgpud.simulation.profiles import Profile

STATE_VARIABLE = "VGPUD_SIM_STATE"


class CardTruth(Struct, frozen=True):
    uuid: str
    clock_ns: int
    busy_ns: int
    switching_ns: int
    memory_bytes: int
    peak_bytes: int


class Holding(Struct, frozen=True):
    gpu_ns: int = 0
    meeting_ns: int = 0
    """The part of that in which a collective only waited for another rank."""
    kernels: int = 0
    memory_bytes: int = 0
    peak_bytes: int = 0


class ProcessTruth(Struct, frozen=True):
    pid: int
    alive: bool
    cards: tuple[Holding, ...]


class Truth(Struct, frozen=True):
    """What really happened, as the simulated hardware counted it."""

    driver_version: int
    cards: tuple[CardTruth, ...]
    processes: tuple[ProcessTruth, ...]

    def of(self, pid: int, card: int = 0) -> Holding:
        found = (each.cards[card] for each in reversed(self.processes) if each.pid == pid)
        return next(found, Holding())

    def cores_since(self, earlier: Truth, *pids: int, card: int = 0) -> float:
        """The percentage of the time between two readings in which these processes had the card."""
        ran = sum(self.of(pid, card).gpu_ns - earlier.of(pid, card).gpu_ns for pid in pids)
        return 100 * ran / (self.cards[card].clock_ns - earlier.cards[card].clock_ns)


@cache
def _control() -> ctypes.CDLL:
    library = ctypes.CDLL(str(paths.SIMULATOR_CONTROL), use_errno=True)
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    for name, result, parameters in (
        ("sim_format", ctypes.c_bool, [ctypes.c_int]),
        ("sim_open", pointer, [text]),
        ("sim_close", None, [pointer]),
        ("sim_set", ctypes.c_bool, [pointer, text, ctypes.c_int64]),
        ("sim_truth", pointer, [pointer]),
        ("sim_free", None, [pointer]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


class Machine:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._engine = _control().sim_open(os.fsencode(path))
        if not self._engine:
            raise VgpudError(f"{path} is not a simulated machine of this version of vgpud")

    @classmethod
    def create(cls, path: Path, profile: Profile) -> Self:
        path.unlink(missing_ok=True)
        with path.open("xb+") as file:
            os.fchmod(file.fileno(), 0o666)  # as a real card's device files are
            if not _control().sim_format(file.fileno()):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        machine = cls(path)
        machine.set(**msgspec.structs.asdict(profile))
        return machine

    @classmethod
    def resume(cls, path: Path, profile: Profile) -> Self:
        """The machine that is there while programs run on it, else a new one."""
        try:
            machine = cls(path)
        except VgpudError:
            return cls.create(path, profile)
        if any(process.alive for process in machine.truth().processes):
            return machine
        machine.close()
        return cls.create(path, profile)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._engine:
            _control().sim_close(self._engine)
        self._engine = None

    def set(self, **settings: int) -> None:
        """Changes fields of the profile, at once and for every process."""
        for name, value in settings.items():
            if not _control().sim_set(self._engine, name.encode(), value):
                raise ValueError(f"the simulator has no setting {name!r}")

    def truth(self) -> Truth:
        text = _control().sim_truth(self._engine)
        try:
            return msgspec.json.decode(ctypes.string_at(text), type=Truth)
        finally:
            _control().sim_free(text)

    @property
    def environment(self) -> Environment:
        """What makes a process load the simulator, and find this machine."""
        old = paths.NATIVE / f"sim-{self.truth().driver_version}"
        return Environment(
            assign={STATE_VARIABLE: str(self.path)},
            prepend={"LD_LIBRARY_PATH": str(old if old.exists() else paths.SIMULATOR_DRIVER)},
        )
