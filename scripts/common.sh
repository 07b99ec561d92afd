# shellcheck shell=bash
# What scripts/test and scripts/bench share. They source it from the repository's root.

PATH=$PATH:/usr/sbin

# Installs the Debian or Ubuntu packages that are missing.
install_packages() {
  local missing=() package sudo=()
  if ! command -v apt-get >/dev/null; then
    echo "no apt-get here; expecting these to be installed: $*" >&2
    return
  fi
  for package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

is_listening() {
  (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# A port below the range that the kernel hands to outgoing connections.
free_port() {
  local port
  while port=$((10000 + RANDOM % 10000)) && grep -q ":$(printf %04X "$port") " /proc/net/tcp 2>/dev/null; do :; done
  echo "$port"
}

await_port() {
  for _ in $(seq 600); do
    if is_listening "$1"; then return; fi
    sleep 0.1
  done
  echo "nothing listens on port $1 after a minute" >&2
  return 1
}
