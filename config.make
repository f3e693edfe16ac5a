# shellcheck shell=sh disable=SC2154
# Adds the rule for the archive that `config` names to nginx's Makefile.

limit_id_root=$(cd "$ngx_addon_dir" && pwd)
limit_id_objs=$(cd "$NGX_OBJS" && pwd)
limit_id_cargo_dir=$(mkdir -p "${CARGO_TARGET_DIR:-$NGX_OBJS/limit_id}" && cd "${CARGO_TARGET_DIR:-$NGX_OBJS/limit_id}" && pwd)
# Listed so that `sudo make install`, which may find no cargo, has nothing to rebuild.
limit_id_sources=$(find "$ngx_addon_dir/src" "$ngx_addon_dir/crates" "$ngx_addon_dir/build" "$ngx_addon_dir/build.rs" \
    "$ngx_addon_dir/Cargo.toml" "$ngx_addon_dir/Cargo.lock" -type f | tr '\n' ' ')

# With musl, Rust links statically by default, and then bindgen cannot load libclang.
case $(rustc -vV) in
    *-musl*) limit_id_rustflags="RUSTFLAGS=\"\$\$RUSTFLAGS -C target-feature=-crt-static\"" ;;
    *) limit_id_rustflags= ;;
esac

# CORE_DEPS has the headers of a library that nginx builds itself, as for --with-openssl=DIR.
# Where CFLAGS is in the environment, make puts nginx's own there, and its -Werror is not meant for the crates' C.
cat <<END >>"$NGX_MAKEFILE"

$limit_id_linked_into:	$NGX_OBJS/$limit_id_archive

$NGX_OBJS/$limit_id_archive:	\$(CORE_DEPS) \$(HTTP_DEPS) $limit_id_sources
	+[ -z "\$\$CFLAGS" ] || CFLAGS="\$\$CFLAGS -Wno-error"; \\
		cd '$limit_id_root' && NGINX_SOURCE_DIR='$PWD' NGINX_BUILD_DIR='$limit_id_objs' $limit_id_rustflags \\
		cargo rustc --release --locked --no-default-features --crate-type staticlib --target-dir '$limit_id_cargo_dir'
	cp "$limit_id_cargo_dir/\$\${CARGO_BUILD_TARGET:-.}/release/$limit_id_archive" \$@

END
