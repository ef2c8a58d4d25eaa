"""Where and in what precision a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from cls_core.runtime.errors import InputError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(["mps"] if torch.backends.mps.is_available() else [])]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise InputError(f"The device {name} is not on this machine. Choose auto, {', '.join(available)}.")
    return torch.device(name)


def native_precision(device: torch.device) -> str:
    """Emulated bf16 is slower than fp32, so it is chosen only where the hardware has it."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


@dataclass(frozen=True)
class Runtime:
    """The device, precision and threads that this machine makes of a request."""

    device: torch.device
    precision: str
    threads: int

    @classmethod
    def choose(cls, device: str, precision: str, threads: int | None = None) -> "Runtime":
        chosen = choose_device(device)
        if precision not in ("auto", *_DTYPES):
            raise InputError(f"The precision cannot be {precision!r}. Choose auto, {', '.join(_DTYPES)}.")
        precision = native_precision(chosen) if precision == "auto" else precision
        return cls(chosen, precision, threads or torch.get_num_threads())

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        low = self.precision != "fp32"
        return torch.autocast(self.device.type, dtype=self.dtype if low else None, enabled=low)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Use these threads. Afterwards the caller has its own thread count and random state back."""
        previous = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        on_cpu = self.device.type == "cpu"
        try:
            with torch.random.fork_rng([] if on_cpu else [self.device], device_type=self.device.type):
                yield
        finally:
            torch.set_num_threads(previous)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    messages = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    is_allocation = isinstance(error, RuntimeError) and any(text in str(error) for text in messages)
    return is_allocation or isinstance(error, MemoryError | torch.OutOfMemoryError)
