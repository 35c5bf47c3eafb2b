"""Replace the GELU/ReLU MLPs of a Hugging Face model with parameter-matched SwiGLU blocks."""

from ffn_surgery.api import convert, evaluate, export, inspect, recover, run
from ffn_surgery.errors import Stopped, SurgeryError
from ffn_surgery.version import __version__

__all__ = [
    "Stopped",
    "SurgeryError",
    "__version__",
    "convert",
    "evaluate",
    "export",
    "inspect",
    "recover",
    "run",
]
