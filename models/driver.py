"""The NVIDIA driver and its cards, read without a framework, and which CUDA builds they can run."""

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

_NEEDS = {13: (580, 7.5), 12: (525, 5.2)}
"""The oldest driver and the lowest compute capability that each CUDA release supports."""
_NO_DEVICE = 100
_CAPABILITY = (75, 76)
"""The driver's numbers for the attributes that hold a card's major and minor compute capability."""
_INSTALL_DRIVER = "on Ubuntu, `sudo apt install nvidia-driver-580`, then restart"


@dataclass(frozen=True)
class Card:
    name: str
    capability: float
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: float | None = None
    """The newest CUDA release that it runs. None if there is no driver."""
    cards: list[Card] = field(default_factory=list)
    """Those that `CUDA_VISIBLE_DEVICES` leaves visible."""
    problem: str | None = None
    """Why a driver that is installed does not start, with the fix."""

    def obstacle(self, cuda: int) -> str | None:
        """Why a build for this CUDA release cannot run here."""
        oldest_driver, capability = _NEEDS[cuda]
        if old := next((card for card in self.cards if card.capability < capability), None):
            others = any(card.capability >= capability for card in self.cards)
            return (
                f"CUDA {cuda} needs compute capability {capability}, and the {old.name} has "
                f"{old.capability}."
            ) + " To use only the newer cards, list them in CUDA_VISIBLE_DEVICES." * others
        if (self.cuda or 0) < cuda:
            return (
                f"CUDA {cuda} needs driver {oldest_driver} or newer, and this one is "
                f"{self.version or 'older'}. To update it: {_INSTALL_DRIVER}."
            )
        return None


def read_driver() -> Driver:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver()
    release, count, problem = ctypes.c_int(), ctypes.c_int(), None
    cuda.cuDriverGetVersion(ctypes.pointer(release))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.pointer(count))
    if status not in (0, _NO_DEVICE):
        problem = (
            f"The NVIDIA driver does not start (CUDA error {status}). After an update it needs "
            "`sudo reboot`; otherwise `nvidia-smi` may say why."
        )
    cards = [_card(cuda, index) for index in range(count.value)]
    return Driver(_version(), release.value // 1000 + release.value % 1000 / 100, cards, problem)


def _card(cuda: ctypes.CDLL, index: int) -> Card:
    card, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    major, minor = ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.pointer(card), index)
    cuda.cuDeviceGetName(name, len(name), card)
    cuda.cuDeviceTotalMem_v2(ctypes.pointer(memory), card)
    for part, attribute in zip((major, minor), _CAPABILITY, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.pointer(part), attribute, card)
    return Card(name.value.decode(), float(f"{major.value}.{minor.value}"), memory.value)


def _version() -> str | None:
    version = ctypes.create_string_buffer(80)
    with suppress(OSError):
        management = ctypes.CDLL("libnvidia-ml.so.1")
        management.nvmlInit_v2()
        management.nvmlSystemGetDriverVersion(version, len(version))
    return version.value.decode() or None


def gpu_advice(installs: Mapping[int, str], installed: int | None) -> str:
    """What to do about a framework that cannot use the cards.

    Args:
        installs: How to install each of its builds, by CUDA release, the newest first.
        installed: The CUDA release of the build that is there, or None for a CPU build.
    """
    driver, newest = read_driver(), max(installs)
    usable = next((cuda for cuda in installs if not driver.obstacle(cuda)), None)
    if driver.cuda is None:
        advice = [f"There is no NVIDIA driver. To install one: {_INSTALL_DRIVER}."]
        advice += [] if installed else [f"Install its CUDA build with {installs[newest]}."]
    elif driver.problem or usable is None:
        advice = [driver.problem or str(driver.obstacle(min(installs)))]
    elif usable == installed:
        advice = [
            f"Its CUDA {usable} build suits this driver. Check that `nvidia-smi` lists the cards "
            "with free memory, and that CUDA_VISIBLE_DEVICES hides none. If so, another "
            "framework may have overwritten its libraries: install it in a new environment."
        ]
    else:
        build = f"Its CUDA {usable} build runs on this machine: install it with {installs[usable]}."
        advice = [*filter(None, [driver.obstacle(newest)]), build]
    return " ".join([*advice, "To train on the CPU, pass --gpu 0."])
