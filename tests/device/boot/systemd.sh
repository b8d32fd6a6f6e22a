#!/bin/bash
# Prints the folder of an arm64 root file system with Debian's systemd, fetching it the first time.
set -euo pipefail
shopt -s inherit_errexit

# shellcheck source=tests/tools/debian.sh
source "$(dirname "$0")/../../tools/debian.sh"

cache=${XDG_CACHE_HOME:-$HOME/.cache}/coretap/systemd
mkdir -p "$cache"
{
  flock 9
  if [[ ! -e $cache/root ]]; then
    rm -rf "$cache"/{apt,draft}
    private_apt_init "$cache/apt" arm64 bookworm
    unpack_with_dependencies "$cache/apt" "$cache/draft" systemd
    rm -rf "$cache"/{apt,draft/usr/share}
    mv "$cache/draft" "$cache/root"
  fi
} 9>"$cache/lock" >&2
echo "$cache/root"
