# shellcheck shell=bash disable=SC2154
# The container image, made and tried without a container engine. Part of packaging/release/make.

own_buildah() {
    buildah --root "$scratch/containers" --runroot "$scratch/run" --storage-driver vfs "$@"
}

make_image() {
    local suite=$1 architecture=$2 package=$3 root=$scratch/root archive=$scratch/image.tar container nginx_version
    install_in_new_root "$suite" "$architecture" "$package" "$root"
    ln -sf /dev/stdout "$root/var/log/nginx/access.log"
    ln -sf /dev/stderr "$root/var/log/nginx/error.log"
    # The first two are copies of the builder's.
    rm -rf "$root"/etc/{hostname,resolv.conf} "${root:?}"/dev/* "$root"/var/cache/apt/*.bin
    nginx_version=$(dpkg-query --root="$root" --show --showformat='${source:Upstream-Version}' nginx)

    container=$(own_buildah from --arch "$architecture" scratch)
    own_buildah add --quiet "$container" "$root" /
    own_buildah config --arch "$architecture" --os linux --port 80 --stop-signal SIGQUIT \
        --env PATH=/usr/sbin:/usr/bin:/sbin:/bin --cmd '["nginx", "-g", "daemon off;"]' \
        --label org.opencontainers.image.title=limit_id --label "org.opencontainers.image.version=$VERSION" "$container"
    own_buildah commit --quiet --rm --disable-compression=false --timestamp "$SOURCE_DATE_EPOCH" \
        "$container" "oci-archive:$archive:localhost/limit_id:$VERSION" >/dev/null

    try_image "$archive" "$architecture"
    deliver "image-$architecture" "$archive" "limit_id-$VERSION-nginx$nginx_version-$architecture.oci.tar"
}

# Runs the archive's own command on the archive's own files.
try_image() {
    local container command
    container=$(own_buildah from --quiet --arch "$2" "oci-archive:$1")
    mapfile -t command < <(own_buildah inspect --format '{{range .OCIv1.Config.Cmd}}{{println .}}{{end}}' "$container" | grep .)
    try_debian_root "$(own_buildah mount "$container")" "${command[@]}"
}
