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

# Runs apt-get, and waits up to ten minutes for another that is running.
# apt's own DPkg::Lock::Timeout covers neither the lock of the lists nor that of the downloads.
patient_apt_get() {
    local errors status deadline=$((SECONDS + 600)) told=false
    while true; do
        status=0
        { errors=$(as_root env LC_ALL=C DEBIAN_FRONTEND=noninteractive apt-get -qq "$@" 2>&1 >&3) || status=$?; } 3>&2
        if ((status == 0 || SECONDS > deadline)) || [[ $errors != *"Could not get lock"* ]]; then
            [[ -z $errors ]] || echo "$errors" >&2
            return "$status"
        fi
        $told || echo "Waiting for another apt to finish" >&2
        told=true
        sleep 2
    done
}

# Runs apt-get without questions, and without starting the servers that it installs.
apt_get() (
    policy=/usr/sbin/policy-rc.d
    # One script at a time, or the first to finish takes the policy away from one that waited for it.
    exec 9</usr/sbin
    flock --wait 600 9 || true
    if [[ ! -e $policy && ! -L $policy ]]; then
        trap 'as_root rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
    fi
    patient_apt_get --no-install-recommends "$@" 9<&-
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
    patient_apt_get update || true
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
