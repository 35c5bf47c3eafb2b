"""Load conversions under another release of transformers than the one that wrote them.

    python scripts/census.py --keep FOLDER      # in one environment
    python scripts/crossing.py FOLDER           # in the other

It fails if a conversion raises or gives other outputs where its original does neither.
"""

import os
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "critical"}

import torch
import transformers
from trial import OUTPUTS

from ffn_surgery.surgery.verify import outputs_agree, probe_outputs

SAME, ORIGINAL_FAILS = "same outputs", "the original itself does not cross"


def fault(folder: Path, part: str, class_name: str, seen: dict[str, Any]) -> str | None:
    try:
        load = getattr(transformers, class_name).from_pretrained
        outputs = probe_outputs(load(folder / part, trust_remote_code=True), seen["inputs"])
    # Models fail with every kind of exception.
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error)[:200]}"
    # Releases differ in the further outputs that they return.
    return None if outputs_agree(outputs[:1], seen[part][:1], tolerance=1e-4) else "OTHER OUTPUTS"


def outcome(folder: Path) -> str:
    seen = torch.load(folder / OUTPUTS, weights_only=True)
    if fault(folder, "source", seen["class"], seen):
        return ORIGINAL_FAILS
    return fault(folder, "out", seen["auto"], seen) or SAME


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    groups = defaultdict(list)
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        groups[outcome(folder)].append(folder.name)
    for name, types in groups.items():
        print(f"{len(types)} {name}", *([] if name == SAME else types))
    sys.exit(bool(groups.keys() - {SAME, ORIGINAL_FAILS}))


if __name__ == "__main__":
    main()
