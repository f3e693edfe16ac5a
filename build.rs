//! Compiles the C accessors, and fails the build if Rust and C lay out a field of nginx
//! differently.

#[path = "build/layout.rs"]
mod layout;
#[path = "build/probe.rs"]
mod probe;

use bindgen::callbacks::{ItemInfo, ParseCallbacks};
use quote::ToTokens;
use std::env;
use std::path::{Path, PathBuf};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WRAPPERS: &str = "src/nginx";
const ACCESSORS: [&str; 3] = [
    "src/nginx/accessors.c",
    "src/nginx/private/open_requests.c",
    "src/nginx/private/variables.c",
];
const LAYOUTS: &str = "src/nginx/private/layouts.c";
/// The newest nginx that the whole test suite has passed on.
const NEWEST_TESTED: (&str, u32) = ("1.31.4", 1_031_004);

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed={WRAPPERS}");

    // An exiting worker unloads its modules while the store's thread may still run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // For `scripts/build`.
    println!(
        "cargo::rustc-env=LIMIT_ID_NGINX_BUILD_DIR={}",
        env::var("DEP_NGINX_BUILD_DIR")?
    );
    warn_if_untested()?;

    let flags = nginx_flags()?;
    let mut compiler = cc::Build::new();
    compiler.flags(&flags).warnings(false);
    compiler.clone().file(LAYOUTS).try_compile_intermediates()?;
    compiler
        .clone()
        .files(ACCESSORS)
        .try_compile("limit_id_accessors")?;

    let bindings = bindings(&flags)?;
    let functions = bindings
        .items
        .iter()
        .filter(|item| matches!(item, syn::Item::ForeignMod(_)));
    std::fs::write(
        out.join("accessors.rs"),
        functions
            .map(|item| item.to_token_stream().to_string())
            .collect::<String>(),
    )?;
    let facts = layout::facts(&bindings, &rust_source(Path::new(WRAPPERS))?);
    std::fs::write(
        out.join("layout.rs"),
        probe::assertions(&facts, compiler, &out)?,
    )?;
    Ok(())
}

fn warn_if_untested() -> Result<()> {
    let (version, (tested, tested_number)) = (env::var("DEP_NGINX_VERSION")?, NEWEST_TESTED);
    if env::var("DEP_NGINX_VERSION_NUMBER")?.parse::<u32>()? > tested_number {
        println!(
            "cargo::warning={version} is newer than {tested}, the newest that limit_id was tested with. \
             Run its tests against this nginx before you rely on it: see docs/reliability.md"
        );
    }
    Ok(())
}

/// The include paths and macros that nginx itself is compiled with.
fn nginx_flags() -> Result<Vec<String>> {
    let includes = env::var("DEP_NGINX_INCLUDE")?;
    // nginx-sys 0.5.0 misspells the key, which then reads `metadata` with the value `cflags=...`.
    let macros = env::var("DEP_NGINX_CFLAGS").or_else(|_| env::var("DEP_NGINX_METADATA"))?;
    let macros = macros.trim_start_matches("cflags=");
    let includes = env::split_paths(&includes).map(|path| format!("-I{}", path.display()));
    Ok(includes
        .chain(
            macros
                .split(' ')
                .filter(|word| word.starts_with("-D"))
                .map(str::to_owned),
        )
        .collect())
}

/// The accessors, and nginx's types as `nginx-sys` declares them: Cargo gives both the same
/// bindgen.
fn bindings(flags: &[String]) -> Result<syn::File> {
    #[derive(Debug)]
    struct WithoutPrefix;
    impl ParseCallbacks for WithoutPrefix {
        fn generated_name_override(&self, item: ItemInfo<'_>) -> Option<String> {
            item.name.strip_prefix("limit_id_").map(str::to_owned)
        }
    }
    let bindings = bindgen::Builder::default()
        .headers(ACCESSORS)
        .clang_args(flags)
        .allowlist_file(".*/(accessors|open_requests|variables)[.]c")
        .allowlist_type("ngx_.*")
        .parse_callbacks(Box::new(WithoutPrefix))
        .layout_tests(false)
        .generate_comments(false)
        .formatter(bindgen::Formatter::None)
        .generate()?;
    Ok(syn::parse_file(&bindings.to_string())?)
}

fn rust_source(path: &Path) -> Result<String> {
    if path.is_dir() {
        return path
            .read_dir()?
            .map(|entry| rust_source(&entry?.path()))
            .collect();
    }
    Ok(if path.extension().is_some_and(|it| it == "rs") {
        std::fs::read_to_string(path)?
    } else {
        String::new()
    })
}
