//! Tells `scripts/build` where the nginx that the module was compiled against lies.

fn main() {
    println!("cargo::rerun-if-env-changed=DEP_NGINX_BUILD_DIR");
    if let Ok(directory) = std::env::var("DEP_NGINX_BUILD_DIR") {
        println!("cargo::rustc-env=LIMIT_ID_NGINX_BUILD_DIR={directory}");
    }
}
