# shellcheck shell=bash
# System set-up shared by the scripts. Names are Debian's and Ubuntu's.

fail() {
    echo "$0: $*" >&2
    exit 1
}

is_installed() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null | sort -u) == installed ]]
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Runs apt-get without questions, and without starting the servers that it installs.
apt_get() (
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy && ! -L $policy ]]; then
        trap 'as_root rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
    fi
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends "$@" >&2
)

# Installs those of the given packages that are missing. Without apt it can only list them.
require_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "This system has no apt. Make sure that it has its equivalents of: $*" >&2
        return
    fi

    local package missing=()
    for package in "$@"; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    ((EUID == 0)) || command -v sudo >/dev/null || fail "sudo is missing. As root, run: apt-get install ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    # One unreachable repository should not stop an install that the others can serve.
    as_root apt-get update -qq >&2 || true
    apt_get install "${missing[@]}" || fail "could not install packages. As root, run: apt-get install ${missing[*]}"
}

# For servers that tests start themselves: one that is installed here does not start at boot either.
require_servers() {
    local package new=()
    for package in "$@"; do
        is_installed "$package" || new+=("$package")
    done
    require_packages "$@"
    for package in "${new[@]}"; do
        if is_installed "$package" && command -v systemctl >/dev/null; then
            as_root systemctl --quiet disable "$package" || echo "$package may start at boot." >&2
        fi
    done
}

# For a program that may have come from elsewhere, whose package would then conflict with it.
require_command() {
    command -v "$1" >/dev/null || require_packages "$2"
}

# Adds a part of the Rust toolchain that a minimal rustup profile leaves out.
require_cargo_command() {
    local command=$1 component=$2
    cargo "$command" --version >/dev/null 2>&1 || rustup component add "$component" ||
        fail "cargo $command is missing. Install Rust's $component."
}
