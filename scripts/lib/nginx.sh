# shellcheck shell=bash
# Fetches and configures nginx's source. Needs packages.sh and debian.sh.

# The series in the nginx-src crate.
# shellcheck disable=SC2034
readonly bundled_series=1.28
# shellcheck disable=SC2034
readonly stable_series=1.30
# Debian's nginx, and the libraries with which it runs on an older system.
readonly nginx_runtime=(nginx libc6 libcrypt1 libpcre2-8-0 libssl3t64 libzstd1 zlib1g)

check_series() {
    [[ $1 =~ ^1\.[1-9][0-9]$ ]] || fail "invalid nginx version \"$1\": give a series, such as 1.22, 1.26, 1.28 or 1.30"
}

# Prints the whole version of a source tree, such as 1.30.6.
nginx_version_in() {
    sed -n 's/^#define NGINX_VERSION *"\(.*\)"/\1/p' "$1/src/core/nginx.h"
}

# Prints a number that changes with a source tree's headers, which Debian may patch within a version.
checksum_of_headers() {
    find -L "$1/src" -name '*.h' -print0 | LC_ALL=C sort -z | xargs -0 cat | cksum | cut -d ' ' -f 1
}

# Prints the Debian suite that has a series.
suite_with() {
    case $1 in
        1.22) echo bookworm ;;
        1.26) echo trixie ;;
        *) echo sid ;;
    esac
}

# Unpacks Debian's newest release of a series into a new directory. It is nginx.org's tarball, without Debian's patches.
# A mirror that lacks the tarball may still have the binary packages: those give the headers, and nginx in prebuilt/.
fetch_nginx() {
    local series=$1 tree=$2 suite index sha256 tarball
    require_packages curl gpgv xz-utils debian-archive-keyring
    suite=$(suite_with "$series")
    rm -rf "$tree.new"
    mkdir -p "$tree.new"
    index=$tree.new/Sources
    download_index "$suite" source/Sources "$index"
    read -r sha256 _ tarball < <(grep -E "^ [0-9a-f]{64} [0-9]+ nginx_${series/./\\.}\.[0-9]+\.orig\.tar\.gz$" "$index" | sort -rV -k 3) ||
        fail "Debian $suite has no nginx $series. Get it from nginx.org, and use scripts/build --nginx-source."

    echo "Fetching $tarball from Debian $suite" >&2
    if download_checked "pool/main/n/nginx/$tarball" "$sha256" "$tree.new/$tarball"; then
        tar --extract --no-same-owner --strip-components=1 --directory "$tree.new" --file "$tree.new/$tarball"
    else
        echo "Taking the nginx that Debian $suite has compiled instead" >&2
        unpack_packages "$suite" "$(dpkg --print-architecture)" "$tree.new/prebuilt" nginx-dev "${nginx_runtime[@]}"
        cp -RL "$tree.new/prebuilt/usr/share/nginx/src/." "$tree.new"
        [[ $(nginx_version_in "$tree.new") == "$series".* ]] || fail "Debian $suite has not compiled nginx $series"
    fi
    rm "$index"
    mv -T "$tree.new" "$tree"
}

# Unpacks Debian's nginx of a series, with only what it and the module need to run, into a new directory.
unpack_nginx_root() {
    local series=$1 architecture=$2 root=$3
    require_packages curl gpgv xz-utils debian-archive-keyring
    unpack_packages "$(suite_with "$series")" "$architecture" "$root" "${nginx_runtime[@]}" libgcc-s1
    ln -s usr/lib usr/lib64 "$root"
    mkdir -p "$root/etc"
    printf '%s\n' 'root:x:0:0::/:' 'nobody:x:65534:65534::/:' >"$root/etc/passwd"
    printf '%s\n' 'root:x:0:' 'nogroup:x:65534:' >"$root/etc/group"
}

# Runs configure in a tree, unless it has run there with the same arguments.
configure_nginx() {
    local tree=$1
    shift
    [[ -f $tree/objs/arguments && $(<"$tree/objs/arguments") == "$*" ]] && return
    (cd "$tree" && ./configure "$@" >configure.log 2>&1) || fail "nginx's configure failed: $(tail "$tree/configure.log")"
    echo "$*" >"$tree/objs/arguments"
}

# With the modules of the bundled nginx: see the nginx-src crate and .cargo/config.toml.
configure_like_bundled() {
    local tree=$1 flags=(
        --with-compat --with-threads --with-cc-opt="-O2 -Wno-error"
        --with-http_{auth_request,realip,ssl,v2}_module --with-stream --with-stream_{realip,ssl}_module
    )
    [[ ! -d $tree/src/http/v3 ]] || flags+=(--with-http_v3_module)
    configure_nginx "$tree" "${flags[@]}" "${@:2}"
}

# Leaves objs/nginx in a configured tree from fetch_nginx.
make_nginx() {
    local tree=$1 libraries
    if [[ -d $tree/prebuilt ]]; then
        require_packages patchelf
        libraries=$(realpath "$tree"/prebuilt/usr/lib/*-linux-gnu)
        patchelf --set-interpreter "$(echo "$libraries"/ld-linux*)" --force-rpath --set-rpath "$libraries" \
            --output "$tree/objs/nginx" "$tree/prebuilt/usr/sbin/nginx"
    else
        make -C "$tree" -f objs/Makefile -j "$(nproc)" binary >"$tree/make.log" 2>&1 ||
            fail "nginx did not compile: $(tail "$tree/make.log")"
    fi
}
