#!/usr/bin/env bash
# A short whole job on the newest Python, as a user would install it. The suite cannot run there.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
enter .venv-3.15 3.15 3.15
install_quickly .
checkout=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python - "$checkout"/docs/*.md <<'PYTHON'
import sys
from compression import zstd
from pathlib import Path

Path("text.txt.zst").write_bytes(zstd.compress(b"".join(Path(p).read_bytes() for p in sys.argv[1:])))
PYTHON
brief=(--config "$checkout/configs/debug.yaml" --data text.txt.zst)
ffn-surgery convert "$checkout/tests/fixtures/format_1/original" converted "${brief[@]}"
ffn-surgery recover converted recovered "${brief[@]}"
ffn-surgery export recovered exported --dtype bfloat16
ffn-surgery evaluate exported --data "$checkout/README.md" --tokens 1000 --max kl=0.05
