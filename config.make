# shellcheck shell=sh disable=SC2154
# Adds the module to nginx's `make modules` and `make install`. Cargo links it whole, so nginx compiles none of it.

limit_id_root=$(cd "$ngx_addon_dir" && pwd)
limit_id_objs=$(cd "$NGX_OBJS" && pwd)
limit_id_cargo_dir=${CARGO_TARGET_DIR:-$limit_id_objs/limit_id}
limit_id_module=ngx_http_limit_id_module.so
# Listed so that `sudo make install`, which may find no cargo, has nothing to rebuild.
limit_id_sources=$(find "$ngx_addon_dir/src" "$ngx_addon_dir/crates" \
    "$ngx_addon_dir/Cargo.toml" "$ngx_addon_dir/Cargo.lock" -type f | tr '\n' ' ')
case $NGX_MODULES_PATH in
    /*) limit_id_destination=$NGX_MODULES_PATH ;;
    *) limit_id_destination=$NGX_PREFIX/$NGX_MODULES_PATH ;;
esac

cat <<END >>"$NGX_MAKEFILE"

modules:	$NGX_OBJS/$limit_id_module

$NGX_OBJS/$limit_id_module:	$NGX_AUTO_CONFIG_H $limit_id_sources
	+cd '$limit_id_root' && NGINX_SOURCE_DIR='$PWD' NGINX_BUILD_DIR='$limit_id_objs' \\
		cargo build --release --locked --no-default-features --features export-modules --target-dir '$limit_id_cargo_dir' && \\
		install -m 644 '$limit_id_cargo_dir/release/lib$limit_id_module' '$limit_id_objs/$limit_id_module'

install:	install-limit-id

install-limit-id:	$NGX_OBJS/$limit_id_module
	mkdir -p '\$(DESTDIR)$limit_id_destination'
	install -m 644 $NGX_OBJS/$limit_id_module '\$(DESTDIR)$limit_id_destination'
END
