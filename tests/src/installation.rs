use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, thread};

pub fn repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The nginx and the module under test.
///
/// | variable | default |
/// |---|---|
/// | `LIMIT_ID_NGINX` | `target/nginx/nginx` |
/// | `LIMIT_ID_MODULE` | `target/nginx/ngx_http_limit_id_module.so`; `static` for an nginx that has it linked in |
/// | `LIMIT_ID_WRAPPER` | none; a command to run nginx under, such as `valgrind -q` or `qemu-aarch64`; `%test%` is the test's name |
///
/// Relative paths start at the repository root.
pub struct Installation {
    pub nginx: PathBuf,
    pub module: PathBuf,
    /// The module is part of nginx, so configs go without their `load_module`.
    pub is_static: bool,
    version: Vec<u32>,
}

impl Installation {
    pub fn get() -> &'static Self {
        static INSTALLATION: LazyLock<Installation> = LazyLock::new(|| {
            let nginx = locate("LIMIT_ID_NGINX", "nginx");
            Installation {
                module: locate("LIMIT_ID_MODULE", "ngx_http_limit_id_module.so"),
                is_static: env::var_os("LIMIT_ID_MODULE").is_some_and(|module| module == "static"),
                version: version_of(&nginx),
                nginx,
            }
        });
        &INSTALLATION
    }

    /// Before 1.25.1, HTTP/2 is a parameter of `listen`.
    pub fn has_http2_directive(&self) -> bool {
        self.version >= vec![1, 25, 1]
    }

    pub fn has_early_hints(&self) -> bool {
        self.version >= vec![1, 29]
    }

    pub(crate) fn is_wrapped() -> bool {
        env::var("LIMIT_ID_WRAPPER").is_ok_and(|wrapper| !wrapper.trim().is_empty())
    }

    /// nginx, under the wrapper if there is one.
    pub fn command(&self) -> Command {
        wrapped(&self.nginx)
    }
}

fn wrapped(nginx: &Path) -> Command {
    let wrapper = env::var("LIMIT_ID_WRAPPER").unwrap_or_default();
    let wrapper = wrapper.replace("%test%", thread::current().name().unwrap_or("unnamed"));
    let mut words = wrapper.split_whitespace();
    let Some(program) = words.next() else {
        return Command::new(nginx);
    };
    let mut command = Command::new(program);
    command.args(words).arg(nginx);
    command
}

fn locate(variable: &str, built_name: &str) -> PathBuf {
    let built = || Path::new("target/nginx").join(built_name);
    repository_root().join(env::var_os(variable).map_or_else(built, PathBuf::from))
}

fn version_of(nginx: &Path) -> Vec<u32> {
    let mut command = wrapped(nginx);
    let output = command
        .arg("-v")
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/build"));
    let text = String::from_utf8_lossy(&output.stderr);
    let (_, version) = text
        .split_once("nginx version: ")
        .unwrap_or_else(|| panic!("{command:?}: {text}"));
    version
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|number| number.parse().ok())
        .take(3)
        .collect()
}
