#!/bin/bash
# Unpacks Debian unstable's perf and Perfetto into a cache, installing nothing, and prints the folder that holds
# perf, perfetto, traced and traced_probes. Debian 12's own perf reopens sysfs on every tick: beating it proves little.
#
#   PATH=$(benches/peers.sh):$PATH
set -euo pipefail

cache=${XDG_CACHE_HOME:-$HOME/.cache}/coretap/peers
# shellcheck source=tests/tools/debian.sh
source "$(dirname "$0")/../tests/tools/debian.sh"

fetch() {
  local root=$cache/root lib=$cache/root/usr/lib/x86_64-linux-gnu program launcher
  private_apt_init "$cache/apt" amd64 sid
  unpack_with_dependencies "$cache/apt" "$root" linux-perf perfetto
  rm -rf "$cache/apt"
  mkdir -p "$cache/bin"
  for program in bin/perf bin/perfetto sbin/traced sbin/traced_probes; do
    launcher=$cache/bin/${program#*/}
    # They need unstable's glibc, and so its loader.
    cat >"$launcher" <<SCRIPT
#!/bin/sh
exec '$lib/ld-linux-x86-64.so.2' --library-path '$lib:$root/usr/lib/perfetto' '$root/usr/$program' "\$@"
SCRIPT
    chmod +x "$launcher"
  done
  touch "$cache/ready"
}

mkdir -p "$cache"
{
  flock 9
  [[ -e $cache/ready ]] || fetch
} 9>"$cache/lock"
echo "$cache/bin"
