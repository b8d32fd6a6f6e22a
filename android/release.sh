# shellcheck shell=bash
# The release archive. Sourced by build.sh.

# build_release [HOST_TOOL]: laid out to be unpacked over /usr/local, or run where it lies.
build_release() {
  local tool=${1:-} name folder shell_and_file
  if [[ -z $tool ]]; then
    cargo build --locked --release --bin coretap
    tool=${CARGO_TARGET_DIR:-$ROOT/target}/release/coretap
  fi
  build_agents
  build_app
  name=$("$tool" --version | tr ' ' -)-$(rustc --print host-tuple)
  folder=$DIST/$name
  rm -rf "$folder"
  mkdir -p "$folder"/{bin,include,share/coretap,share/doc/coretap}
  cp "$tool" "$folder/bin/coretap"
  cp android/include/coretap.h "$folder/include"
  cp -R "$DIST"/{agent,coretap.aar,coretap.pom} proto/coretap.proto android/boot "$folder/share/coretap"
  cp -R README.md LICENSE-* docs "$folder/share/doc/coretap"
  "$tool" man-pages "$folder/share/man/man1"
  for shell_and_file in bash:bash-completion/completions/coretap zsh:zsh/site-functions/_coretap \
    fish:fish/vendor_completions.d/coretap.fish; do
    mkdir -p "$(dirname "$folder/share/${shell_and_file#*:}")"
    "$tool" completions "${shell_and_file%:*}" >"$folder/share/${shell_and_file#*:}"
  done
  tar -czf "$folder.tar.gz" -C "$DIST" "$name"
  rm -rf "$folder"
  echo "$folder.tar.gz"
}
