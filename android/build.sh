#!/usr/bin/env bash
# Builds what runs on devices, into target/dist.
set -euo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: android/build.sh                         everything
       android/build.sh agent [ARCH...]         static agents for aarch64, armv7 and x86_64, also left
                                                where an installed coretap finds them
       android/build.sh cargo TARGET ARGS...    cargo for any Rust target, as in: cargo aarch64-apple-darwin check
TEXT
  exit 2
}

ROOT=$(cd "$(dirname "$0")/.." && pwd)
DIST=$ROOT/target/dist
cd "$ROOT"

# shellcheck source=android/toolchain.sh
source "$ROOT/android/toolchain.sh"
# shellcheck source=android/agent.sh
source "$ROOT/android/agent.sh"

# publish FILE DESTINATION: by renaming, so that a test or a push under way never sees half a file.
publish() {
  mkdir -p "$(dirname "$2")"
  cp "$1" "$2.$$"
  mv "$2.$$" "$2"
  echo "${2#"$ROOT"/}: $(($(wc -c <"$2"))) bytes"
}

case ${1:-all} in
  all) build_agents ;;
  agent) build_agents "${@:2}" ;;
  cargo)
    (($# >= 3)) || usage
    cross_cargo "${@:2}"
    ;;
  *) usage ;;
esac
