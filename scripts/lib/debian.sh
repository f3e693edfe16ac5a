# shellcheck shell=bash
# Verified downloads from any Debian suite, which leave this system's apt alone. Needs packages.sh.

readonly debian_mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
readonly debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg

download() {
    curl --fail --silent --show-error --location --retry 3 --output "$2" "$debian_mirror/$1"
}

# Returns 1 if the mirror does not give the file, and ends the script if it gives another.
download_checked() {
    local path=$1 sha256=$2 file=$3
    download "$path" "$file" || return 1
    sha256sum --check --status <<<"$sha256  $file" || fail "$debian_mirror/$path does not have the checksum that Debian signed"
}

# Saves an index of a suite, such as source/Sources, that Debian has signed.
download_index() {
    local suite=$1 name=main/$2.xz file=$3 status valid_until sha256
    download "dists/$suite/InRelease" "$file.signed" || fail "could not reach Debian $suite at $debian_mirror"
    # Several releases' keys sign a suite, and gpgv fails if one is newer than this system. One good signature is enough.
    status=$(gpgv --keyring "$debian_keyring" --status-fd 1 --output "$file.release" "$file.signed" 2>/dev/null) || true
    [[ $status == *"] GOODSIG "* && ! $status =~ \]\ (BADSIG|ERROR)\  ]] ||
        fail "no key in $debian_keyring vouches for Debian $suite. Upgrade debian-archive-keyring."

    valid_until=$(sed -n 's/^Valid-Until: //p' "$file.release")
    [[ -z $valid_until ]] || (($(date --date="$valid_until" +%s) > EPOCHSECONDS)) ||
        echo "Warning: the mirror's index of Debian $suite expired on $valid_until, so it may lack recent fixes." >&2

    sha256=$(awk -v name="$name" 'length($1) == 64 && $3 == name { print $1 }' "$file.release")
    download_checked "dists/$suite/$name" "$sha256" "$file.xz" || fail "could not download $name of Debian $suite"
    xz --decompress --force "$file.xz"
    rm "$file.signed" "$file.release"
}

# Unpacks the given binary packages, without their dependencies, into a new directory.
unpack_packages() {
    local suite=$1 architecture=$2 directory=$3 package stanza
    mkdir -p "$directory"
    download_index "$suite" "binary-$architecture/Packages" "$directory/Packages"
    for package in "${@:4}"; do
        stanza=$(awk -v RS= -v name="$package" '$2 == name { last = $0 } END { print last }' "$directory/Packages")
        [[ -n $stanza ]] || fail "Debian $suite has no $package for $architecture"
        download_checked "$(sed -n 's/^Filename: //p' <<<"$stanza")" "$(sed -n 's/^SHA256: //p' <<<"$stanza")" "$directory/deb" ||
            fail "could not download $package of Debian $suite"
        dpkg-deb --extract "$directory/deb" "$directory"
    done
    rm "$directory/Packages" "$directory/deb"
}
