//! Tells `scripts/build` where the nginx that the module was compiled against lies, and the
//! module whether that nginx has regular expressions.

fn main() {
    // An exiting worker unloads its modules while the store's thread may still run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-check-cfg=cfg(nginx_has_regex)");
    if std::env::var("DEP_NGINX_FEATURES").is_ok_and(|features| features.split(',').any(|name| name == "pcre")) {
        println!("cargo::rustc-cfg=nginx_has_regex");
    }
    println!("cargo::rerun-if-env-changed=DEP_NGINX_BUILD_DIR");
    if let Ok(directory) = std::env::var("DEP_NGINX_BUILD_DIR") {
        println!("cargo::rustc-env=LIMIT_ID_NGINX_BUILD_DIR={directory}");
    }
}
