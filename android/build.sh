#!/usr/bin/env bash
# Builds what runs on devices, into target/dist.
set -euo pipefail

usage() {
  cat >&2 <<'TEXT'
usage: android/build.sh                         everything
       android/build.sh agent [ARCH...]         static agents for aarch64, armv7 and x86_64, also left
                                                where an installed coretap finds them
       android/build.sh jni [ABI...]            libcoretap.so for arm64-v8a, armeabi-v7a and x86_64
       android/build.sh host                    libcoretap.so, coretap.jar and coretap.h for this machine
       android/build.sh app                     jni and host, then the AAR, its POM and the sample APK
       android/build.sh release [HOST_TOOL]     everything, then an archive of it with the host tool, which is
                                                built unless one is given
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
# shellcheck source=android/library.sh
source "$ROOT/android/library.sh"
# shellcheck source=android/archives.sh
source "$ROOT/android/archives.sh"
# shellcheck source=android/release.sh
source "$ROOT/android/release.sh"

# publish FILE DESTINATION: by renaming, so that a test or a push under way never sees half a file.
publish() {
  mkdir -p "$(dirname "$2")"
  cp "$1" "$2.$$"
  mv "$2.$$" "$2"
  echo "${2#"$ROOT"/}: $(($(wc -c <"$2"))) bytes"
}

build_host() {
  build_host_library
  build_jar
  publish android/include/coretap.h "$DIST/host/coretap.h"
}

build_app() {
  build_device_libraries "${ABIS[@]}"
  build_host
  build_aar
  build_sample
}

case ${1:-all} in
  all)
    build_agents
    build_app
    ;;
  jni) build_device_libraries "${@:2}" ;;
  host) build_host ;;
  app) build_app ;;
  release) build_release "${@:2}" ;;
  agent) build_agents "${@:2}" ;;
  cargo)
    (($# >= 3)) || usage
    cross_cargo "${@:2}"
    ;;
  *) usage ;;
esac
