#!/bin/bash
# What a call costs an app, from C and from Java, beside the bare system calls that it needs.
# Run it as root, after `android/build.sh host`, to see both the perf path and the rusage path.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
host=$root/target/dist/host
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cc -O2 -Wall -Wextra -Werror -I "$host" "$root/benches/sections/costs.c" -L "$host" -lcoretap -Wl,-rpath,"$host" -o costs
javac -Xlint:all -Werror -cp "$host/coretap.jar" -d . "$root/benches/sections/Costs.java"
./costs
java -Djava.library.path="$host" -cp "$host/coretap.jar:." Costs

# A call that is dropped is cheaper than one that is kept.
for trace in *.ctap; do
  if grep -q 'faster than they could be written' "$trace"; then
    echo "$trace lost calls, so these figures are too low: run it again on a quieter machine" >&2
    exit 1
  fi
done
