# shellcheck shell=bash
# System set-up shared by the scripts. Names are Debian's and Ubuntu's.

fail() {
    echo "$0: $*" >&2
    exit 1
}

is_installed() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null | sort -u) == installed ]]
}

# Installs those of the given packages that are missing. Without apt it can only list them.
require_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "This system has no apt. Make sure that it has its equivalents of: $*" >&2
        return
    fi

    local package missing=() as_root=()
    for package in "$@"; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "sudo is missing. As root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    echo "Installing ${missing[*]}" >&2
    # One unreachable repository should not stop an install that the others can serve.
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >&2 ||
        fail "could not install packages. As root, run: apt-get install ${missing[*]}"
}

# Adds a part of the Rust toolchain that a minimal rustup profile leaves out.
require_cargo_command() {
    local command=$1 component=$2
    cargo "$command" --version >/dev/null 2>&1 || rustup component add "$component" ||
        fail "cargo $command is missing. Install Rust's $component."
}
