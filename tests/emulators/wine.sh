#!/usr/bin/env bash
# A Windows x64 Python 3.11, in a venv with a slim onnxprof, under Wine on Debian 12 (as root).
#   wine.sh DIR [REPO]      Run it again after changing REPO. RUNTIME=... picks the onnxruntime package.
#   DIR/onnxprof model.onnx      DIR/python app.py      DIR/win cmd /c ...
# Work under DIR/work, which is drive T:. From Z:, Linux's /proc would show.
# Piped output is cp1252, as on Windows. Needs apt, uv, micromamba and a host Python 3.11.
set -euo pipefail
mkdir -p "$1"; dir=$(realpath "$1"); repo=$(realpath "${2:-.}")
step() { echo "[$SECONDS s] $*"; }

step tools
if ! command -v wine >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends wine wine64 >/dev/null
fi
uv=${UV:-uv}

step python
# 3.11, as 3.12 calls CopyFile2 and WMI, in which Wine 8 aborts. conda-forge's build brings
# Microsoft's own C runtime, which numpy 2 needs: Wine 8's lacks crealf.
[ -e "$dir/base/python.exe" ] ||
  micromamba create -qy -p "$dir/base" --platform win-64 -c conda-forge python=3.11 --no-pyc

# Each file operation is a round trip to wineserver. On one core, imports take less than half as long.
core=$(python3 -c 'import os; print(max(os.sched_getaffinity(0)))')
cat >"$dir/win" <<WIN
#!/usr/bin/env bash
taskset -pc $core \$\$ >/dev/null
export WINEPREFIX="$dir/prefix" WINEDEBUG=\${WINEDEBUG:--all} LC_ALL=C.UTF-8 ORT_DISABLE_TELEMETRY=1
export WINEDLLOVERRIDES="ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml,winedbg.exe="
# As after venv\\Scripts\\activate.
export WINEPATH="Z:$dir/venv/Scripts;Z:$dir/base/Library/bin"
unset PYTHONDONTWRITEBYTECODE
# Wine's daemons outlive the command, so they must not inherit the caller's pipes or locks.
for fd in \$(ls /proc/\$\$/fd); do ((fd > 2 && fd < 255)) && exec {fd}>&-; done
{ wineserver -p10 && wine cmd /c exit; } </dev/null &>/dev/null
exec wine "\$@"
WIN
for name in python onnxprof; do
  printf '#!/bin/sh\nexec "%s/win" "Z:%s/venv/Scripts/%s.exe" "$@"\n' "$dir" "$dir" $name >"$dir/$name"
done
chmod +x "$dir"/{win,python,onnxprof}

step venv
if [ ! -e "$dir/venv/Scripts/pip.exe" ]; then
  mkdir -p "$dir/prefix"
  "$dir/win" winecfg -v win10 2>/dev/null
  "$dir/win" "Z:$dir/base/python.exe" -m venv "Z:$dir/venv" 2>&1 </dev/null | cat
fi
mkdir -p "$dir/work"
ln -sfn "$dir/work" "$dir/prefix/dosdevices/t:"

step wheels
"$uv" pip install -q --system-certs --only-binary :all: --python-platform x86_64-pc-windows-msvc \
  --python-version 3.11 --target "$dir/venv/Lib/site-packages" \
  "${RUNTIME:-onnxruntime}" -r "$repo/packaging/slim/pyproject.toml"

step onnxprof
# Windows' own pip installs it, so that Scripts\onnxprof.exe is the real launcher.
"$uv" build -q --system-certs --wheel --clear --out-dir "$dir/dist" "$repo/packaging/slim"
"$dir/python" -m pip install -q --no-index --no-deps --no-compile --force-reinstall \
  "Z:$(ls "$dir"/dist/onnxprof_slim-*.whl)" 2>&1 </dev/null | cat

step bytecode
# The host's Python 3.11 writes the same files, and much sooner.
python3 -m compileall -qq -x '/tests?/' "$dir/venv/Lib/site-packages" "$dir/base/Lib" || true
step done
