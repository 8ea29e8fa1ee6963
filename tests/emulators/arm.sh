#!/usr/bin/env bash
# Debian's arm64 Python 3.11 with a slim onnxprof, under qemu-user on x86 Debian 12 (as root).
#   arm.sh DIR [REPO]       Run it again after changing REPO. RUNTIME=... picks the onnxruntime package.
#   DIR/onnxprof model.onnx      DIR/python app.py
# It poses as a Raspberry Pi 5. Times mean nothing here: a kernel is hundreds of times slower.
# No binfmt_misc, chroot or foreign dpkg architecture. Needs apt, uv and a host Python 3.11.
set -euo pipefail
mkdir -p "$1"; dir=$(realpath "$1"); repo=$(realpath "${2:-.}"); root=$dir/root
step() { echo "[$SECONDS s] $*"; }

step tools
if ! command -v qemu-aarch64 >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends qemu-user >/dev/null
fi
uv=${UV:-uv}

step python
mkdir -p "$dir"/apt/{lists,archives}/partial "$root/proc"; touch "$dir/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$dir/apt"
  -o "Dir::State::status=$dir/apt/status" -o "Dir::Cache=$dir/apt" -o APT::Sandbox::User=root
  -o Dir::Etc::SourceList=/etc/apt/sources.list.d/debian.sources -o Dir::Etc::SourceParts=-)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6 >/dev/null
for deb in "$dir"/apt/archives/*.deb; do dpkg-deb -x "$deb" "$root"; done
# qemu walks all of the folder that -L names, so the packages stay outside it.
ln -sf aarch64-linux-gnu/ld-linux-aarch64.so.1 "$root/lib/ld-linux-aarch64.so.1"

# qemu 7.2 would show the host's x86 /proc/cpuinfo, but prefers a file under -L. This is a Raspberry Pi 5's.
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %s\nBogoMIPS\t: 108.00\nFeatures\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0b\nCPU revision\t: 1\n\n' \
    "$cpu" "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
done >"$root/proc/cpuinfo"
printf 'Revision\t: d04170\nModel\t\t: Raspberry Pi 5 Model B Rev 1.0\n' >>"$root/proc/cpuinfo"

# -0 makes this script sys.executable, so that workers and recorded programs are emulated too.
cat >"$root/usr/bin/python" <<PY
#!/bin/sh
unset PYTHONDONTWRITEBYTECODE
export ORT_DISABLE_TELEMETRY=1
exec qemu-aarch64 -cpu "\${ARM_CPU:-cortex-a76}" -L "$root" -0 "$root/usr/bin/python" "$root/usr/bin/python3.11" "\$@"
PY
ln -sf "$root/usr/bin/python" "$dir/python"
printf '#!/bin/sh\nPATH="%s:$PATH" exec python -m onnxprof "$@"\n' "$dir" >"$dir/onnxprof"
chmod +x "$root/usr/bin/python" "$dir/onnxprof"

step wheels
mkdir -p "$root/usr/local/lib/python3.11"
ln -sfn "$dir/site" "$root/usr/local/lib/python3.11/dist-packages"
"$uv" build -q --system-certs --wheel --clear --out-dir "$dir/dist" "$repo/packaging/slim"
install=("$uv" pip install -q --system-certs --only-binary :all: --python-platform aarch64-manylinux_2_36
  --python-version 3.11 --target "$dir/site")
"${install[@]}" \
  "${RUNTIME:-onnxruntime}" -r "$repo/packaging/slim/pyproject.toml"
"${install[@]}" --no-deps --reinstall "$dir"/dist/onnxprof_slim-*.whl
# The folder with that cpuinfo also hides the list of processes, so psutil goes round it.
sed -i 's|PROCFS_PATH = "/proc"|PROCFS_PATH = "/proc/self/root/proc"|' "$dir/site/psutil/__init__.py"

step bytecode
# The same on every processor, and ten times quicker with the host's Python 3.11.
python3 -m compileall -qq -x '/tests?/' "$dir/site" "$root/usr/lib/python3.11" || true
step done
