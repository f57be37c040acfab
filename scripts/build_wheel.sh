#!/usr/bin/env bash
# usage: scripts/build_wheel.sh FOLDER [PYTHON]
# Builds a manylinux wheel in FOLDER, from the sdist and with none of the system's libraries.
set -euo pipefail
root=$(dirname "$(realpath "$0")")/..
folder=$1

# A wheel is on the stable ABI only if Python 3.12 or later builds it.
find_python() {
  local python test='import sys, sysconfig, pathlib
headers = pathlib.Path(sysconfig.get_path("include"), "Python.h")
sys.exit(sys.version_info < (3, 12) or not headers.exists() or "t" in sys.abiflags)'
  for python in python3 python3.{12..15} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3; do
    "$python" -c "$test" 2>/dev/null && echo "$python" && return
  done
  echo "There is no Python 3.12 or later with its headers, so the wheel is for $(python3 -V) alone." >&2
  echo python3
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${2:-$(find_python)}" -m venv "$work/tools"
# Every path of the build then lies in one folder, which lets ccache serve the next build.
export PATH=$work/tools/bin:$PATH TMPDIR=$work CCACHE_BASEDIR=$work
! command -v ccache >/dev/null || export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache

pip install --quiet --disable-pip-version-check 'pip>=25.1' # For --group.
pip install --quiet --disable-pip-version-check --group "$root/pyproject.toml:wheel"
python -m build "$root" --outdir "$work/built" -Cbuild-dir=build -Ccmake.define.GRAPHKILN_DOWNLOAD=ON
auditwheel repair "$work"/built/*.whl --wheel-dir "$folder"
