# shellcheck shell=bash
# Debian packages for tests and benchmarks. Source this file.

# install_missing PACKAGE...: installs on this machine whichever of them it lacks.
install_missing() {
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  echo "installing ${missing[*]}" >&2
  # An unreachable third-party source fails the update, and need not stop the install.
  "${apt[@]}" update >&2 || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# private_apt_init STATE ARCH SUITE...: an apt state in which nothing is installed, on this machine's mirror.
private_apt_init() {
  local state=$1 arch=$2 mirror suite
  shift 2
  # shellcheck disable=SC2016 # apt expands these
  mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' | awk '$1 == "bookworm" && !n++ {print $2}')
  if [[ -z $mirror ]]; then
    echo "this needs Debian 12: apt has no bookworm mirror here" >&2
    return 1
  fi
  mkdir -p "$state"/{lists/partial,cache/archives/partial}
  : >"$state/status"
  for suite; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
  done >"$state/sources.list"
  cat >"$state/apt.conf" <<CONF
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "/dev/null";
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state/cache";
APT::Architecture "$arch";
#clear APT::Architectures;
APT::Architectures { "$arch"; };
APT::Sandbox::User "$(id -un)";
APT::Install-Recommends "false";
Acquire::Languages "none";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
CONF
  apt-get -qq -c "$state/apt.conf" update >&2
}

# unpack_with_dependencies STATE FOLDER APT_ARGUMENT...: what `apt-get install` would add, unpacked into FOLDER.
unpack_with_dependencies() {
  local state=$1 folder=$2
  shift 2
  apt-get -qq -c "$state/apt.conf" -y --download-only install "$@" >&2
  unpack_downloads "$state" "$folder"
}

# unpack_alone STATE FOLDER PACKAGE...
unpack_alone() {
  local state=$1 folder=$2
  shift 2
  (cd "$state/cache/archives" && apt-get -qq -c "$state/apt.conf" download "$@" >&2)
  unpack_downloads "$state" "$folder"
}

unpack_downloads() {
  local deb
  mkdir -p "$2"
  for deb in "$1"/cache/archives/*.deb; do
    dpkg -x "$deb" "$2"
    rm "$deb"
  done
}
