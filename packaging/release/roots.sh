# shellcheck shell=bash disable=SC2154
# Makes Debian roots, and runs programs in them. Needs root, a mount namespace, debian.sh and trial.sh.

readonly roots=$RELEASE_CACHE/roots
# Followed by a root's mounts and a command. It has no network, and its processes end with it.
readonly sandbox=(bwrap --unshare-net --unshare-pid --unshare-ipc --die-with-parent --clearenv --chdir /
    --setenv PATH /usr/sbin:/usr/bin:/sbin:/bin --setenv DEBIAN_FRONTEND noninteractive)
readonly kernel_files=(--dev /dev --proc /proc)

# For nginx's configure, dpkg's scripts and the trials. No compiler runs under it.
emulate_arm64() {
    local formats=/proc/sys/fs/binfmt_misc
    [[ -e $formats/register ]] || mount -t binfmt_misc binfmt_misc "$formats"
    [[ -e $formats/qemu-aarch64 ]] || cat /usr/lib/binfmt.d/qemu-aarch64.conf >"$formats/register"
}

copy_tree() {
    rm -rf "$2.new"
    cp --archive --reflink=auto "$1" "$2.new"
    mv -T "$2.new" "$2"
}

# Has a command fill a directory, given as its last argument, unless it has within a day: Debian updates its nginx.
refresh() {
    local directory=$1
    [[ -d $directory && -n $(find "$directory" -maxdepth 0 -mtime -1) ]] && return
    echo "Making $directory" >&2
    rm -rf --one-file-system "$directory" "$directory.part"
    "${@:2}" "$directory.part"
    touch "$directory.part"
    mv -T "$directory.part" "$directory"
}

bootstrap() {
    local suite=$1 architectures=$2 packages=$3 root=$4 sources=("deb $debian_mirror $1 main")
    # Debian 11 gets no more updates, and runs nothing but the compiler.
    [[ $suite == bullseye ]] || sources+=("deb $debian_mirror-security $suite-security main")
    # Its check wants arch-test, only to learn what emulate_arm64 has seen to.
    mmdebstrap --quiet --mode=root --variant=apt --skip=check/qemu --keyring="$debian_keyring" \
        --architectures="$architectures" --include="$packages" --dpkgopt=force-unsafe-io \
        --customize-hook="rm '$root/etc/dpkg/dpkg.cfg.d/99mmdebstrap'" "$suite" "$root" "${sources[@]}"
}

# One root compiles for both architectures.
require_build_root() {
    local suite=$1 packages=(build-essential gcc-aarch64-linux-gnu libclang-dev tzdata
        {libc6,libpcre2,libssl,zlib1g}-dev{,:arm64})
    [[ $suite == bullseye ]] || packages+=(nginx-dev)
    refresh "$roots/build-$suite" bootstrap "$suite" amd64,arm64 "${packages[*]}"
}

# Leaves a root that has Debian's nginx, the given package and no compiler.
install_in_new_root() {
    local suite=$1 architecture=$2 package=$3 root=$4
    refresh "$roots/$suite-$architecture" bootstrap "$suite" "$architecture" "nginx tzdata ca-certificates"
    copy_tree "$roots/$suite-$architecture" "$root"
    ! compgen -G "$root/usr/bin/*cc" >/dev/null || fail "$root has a compiler"
    "${sandbox[@]}" --bind "$root" / "${kernel_files[@]}" --tmpfs /tmp --ro-bind "$package" /tmp/package.deb \
        apt-get -qq -o Dpkg::Use-Pty=0 install /tmp/package.deb
}

# Expects a 429 from a command that serves /trial/limits.conf in a root.
expect_refusal_in() {
    local root=$1
    expect_refusal "$root/trial" "${sandbox[@]}" --bind "$root" / "${kernel_files[@]}" "${@:2}"
}

# The same with Debian's own nginx.conf, which must load the module by itself.
try_debian_root() {
    local root=$1
    write_trial "$root" /trial ''
    cp "$root/trial/limits.conf" "$root/etc/nginx/conf.d"
    expect_refusal_in "$@"
}
