# Sourced by the other scripts: find a Python, and install the package in an environment of it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
oldest=$(<.python-version)

fail() { echo "error: $*" >&2; exit 1; }

# path_of COMMAND LOWEST [HIGHEST]: where that Python is, if its version is in the range.
path_of() {
  "$1" - "$2" "${3:-99.0}" 2>/dev/null <<'PYTHON'
import sys
lowest, highest = (tuple(map(int, each.split("."))) for each in sys.argv[1:])
print(sys.executable) if lowest <= sys.version_info[:2] <= highest else sys.exit(1)
PYTHON
}

# find_python LOWEST [HIGHEST]: the user's usual one comes first, so it is asked for outside the
# checkout, where .python-version does not steer pyenv.
find_python() {
  local place name
  for place in / .; do
    for name in ${PYTHON:+"$PYTHON"} python3 "python$1" python3.15; do
      (cd "$place" && path_of "$name" "$@") && return
    done
  done
  return 1
}

# uv fetches a Python, and pip fetches uv.
fetch_python() {
  local uv
  if ! uv=$(command -v uv); then
    uv=.venv-uv/bin/uv
    [[ -x $uv ]] || { "$(find_python 3.9)" -m venv .venv-uv && .venv-uv/bin/pip install --quiet uv; } >&2
  fi
  "$uv" python install --no-bin "$1" >&2 && "$uv" python find --system "$1"
}

# enter FOLDER LOWEST [HIGHEST]: activate that environment, creating it if need be.
enter() {
  local folder=$1 python
  shift
  if [[ ! -f $folder/bin/activate ]]; then
    python=$(find_python "$@" || fetch_python "$1") ||
      fail "This needs Python $1: run \`uv python install $1\`, or set PYTHON to its path."
    "$python" -m venv "$folder"
  fi
  path_of "$folder/bin/python" "$@" >/dev/null ||
    fail "$PWD/$folder is of another Python than $1${2:+ to $2}: delete it, and run this again."
  source "$folder/bin/activate"
}

install() { python -m pip install --quiet "$@"; }

# uv is several times as fast, but does not read pip's settings, such as a mirror.
install_quickly() { { install uv && uv pip install --quiet --compile-bytecode "$@"; } || install "$@"; }
