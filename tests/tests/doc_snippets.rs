//! Every `nginx` block in the README and in `docs/` passes `nginx -t`.
//!
//! A block is the inside of `http {}`, unless it has its own `http {` or `load_module`. Its ports
//! and system paths move to the test's own, and the files and upstreams that it names are provided.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use limit_id_tests::{Config, Installation, Port, repository_root};

const SYSTEM_DIRECTORIES: [&str; 6] = ["/etc/", "/run/", "/srv/", "/tmp/", "/usr/", "/var/"];

#[test]
fn every_nginx_block_in_the_manual_passes_nginx_t() {
    let (mut checked, mut failures) = (0, String::new());
    for page in pages() {
        for (line, block) in nginx_blocks(&fs::read_to_string(&page).unwrap()) {
            checked += 1;
            if let Err(output) = check(&block) {
                failures += &format!("{}:{line}: {output}\n", page.display());
            }
        }
    }
    assert!(
        checked > 0 && failures.is_empty(),
        "of {checked} blocks, these fail:\n{failures}"
    );
}

/// nginx cannot move a port between one address and all on a reload, and `nginx -s reload` does not
/// say so.
#[test]
fn one_example_can_replace_another_by_a_reload() {
    let mut addresses = BTreeMap::new();
    for page in pages() {
        for (line, block) in nginx_blocks(&fs::read_to_string(&page).unwrap()) {
            let words: Vec<_> = block
                .split([' ', '\n', ';'])
                .filter(|word| !word.is_empty())
                .collect();
            for address in words
                .windows(2)
                .filter(|pair| pair[0] == "listen")
                .map(|pair| pair[1])
            {
                let port = address.rsplit(':').next().unwrap();
                let first = addresses
                    .entry(port.to_owned())
                    .or_insert_with(|| address.to_owned());
                assert_eq!(address, first, "{}:{line}", page.display());
            }
        }
    }
    assert!(addresses.contains_key("8080"));
}

#[test]
fn a_block_gets_what_it_names_and_still_fails_on_a_mistake() {
    let block = "limit_id_secret /etc/nginx/limit_id.secret;
                 limit_id_zone all zone=z:64k rate=1r/s;
                 server {
                     listen 443 ssl; listen [::]:443 ssl;
                     ssl_certificate site.crt; ssl_certificate_key site.key;
                     access_log /var/log/nginx/site.log;
                     location / { include proxy_params; limit_id zone=z; proxy_pass http://app/v1; }
                 }";
    check(block).unwrap();
    check(&format!(
        "load_module modules/ngx_http_limit_id_module.so;\nhttp {{ {block} }}"
    ))
    .unwrap();
    assert!(
        check(&block.replace("1r/s", "1r/x"))
            .unwrap_err()
            .contains("1r/x")
    );
    assert_eq!(
        nginx_blocks("text\n  ```nginx\n  a;\n  ```\n```sh\nb\n```"),
        [(2, "  a;\n".to_owned())]
    );
}

fn pages() -> impl Iterator<Item = PathBuf> {
    [repository_root().to_owned(), repository_root().join("docs")]
        .into_iter()
        .flat_map(|directory| {
            directory
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().path())
        })
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

/// Each block, with the number of the line that opens it.
pub fn nginx_blocks(markdown: &str) -> Vec<(usize, String)> {
    let mut lines = (1..).zip(markdown.lines());
    let mut blocks = Vec::new();
    while let Some((number, _)) = lines.find(|(_, line)| line.trim() == "```nginx") {
        let inside = lines.by_ref().take_while(|(_, line)| line.trim() != "```");
        blocks.push((
            number,
            inside.map(|(_, line)| format!("{line}\n")).collect(),
        ));
    }
    blocks
}

fn check(block: &str) -> Result<String, String> {
    let mut needs = Needs::default();
    let mut text: String = block
        .split_inclusive([';', '{', '}', '\n'])
        .map(|part| needs.relocate(part))
        .collect();
    let has = |directive: &str| needs.directives.contains(directive);
    let upstreams: String = (needs.hosts.difference(&needs.upstreams))
        .map(|name| format!("upstream {name} {{ server %upstream%; }}"))
        .collect();

    let mut config = if has("http") || has("load_module") {
        text = text.replacen("http {", &format!("http {{ {upstreams}"), 1);
        let load_module = if has("load_module") {
            ""
        } else {
            "load_module %module%;"
        };
        let events = if has("events") { "" } else { "events {}" };
        Config::whole_file(format!("{load_module}{text}{events}"))
    } else {
        Config::new(text + &upstreams)
    };
    for (path, content) in &needs.files {
        config = config.file(path, *content);
    }
    config.check()
}

/// What a block expects of the machine around it.
#[derive(Default)]
struct Needs {
    directives: BTreeSet<String>,
    ports: BTreeMap<String, Port>,
    files: BTreeMap<String, &'static str>,
    hosts: BTreeSet<String>,
    upstreams: BTreeSet<String>,
}

impl Needs {
    /// Rewrites one directive, or one line of it, and notes what it needs.
    fn relocate(&mut self, part: &str) -> String {
        let words: Vec<_> = part
            .split([' ', '\n', ';'])
            .filter(|word| !word.is_empty())
            .collect();
        self.directives
            .extend(words.first().map(|&directive| directive.to_owned()));
        match words[..] {
            [] | ["location", ..] => part.to_owned(),
            ["load_module", path] if path.ends_with("/ngx_http_limit_id_module.so") => {
                part.replace(path, "%module%")
            }
            // Without a listen, a server would take port 80 of every address.
            ["server", "{"] => format!("{part} listen %address%;"),
            ["listen", address, ..] => {
                let port = self
                    .ports
                    .entry(address.to_owned())
                    .or_insert_with(Port::reserve);
                part.replacen(address, &port.address().to_string(), 1)
            }
            ["http2", _] if !Installation::get().has_http2_directive() => String::new(),
            ["upstream", name, ..] => {
                self.upstreams.insert(name.to_owned());
                part.to_owned()
            }
            [directive, url] if directive.ends_with("_pass") => {
                let host = url.rsplit("://").next().unwrap().split('/').next().unwrap();
                self.hosts
                    .extend((!host.contains([':', '$'])).then(|| host.to_owned()));
                part.to_owned()
            }
            [directive, ..] => part
                .split_inclusive(' ')
                .map(|word| self.relocate_path(directive, word))
                .collect(),
        }
    }

    fn relocate_path(&mut self, directive: &str, word: &str) -> String {
        let bare = word.trim_end_matches([' ', '\n', ';']);
        if bare.is_empty() || bare == directive && !bare.contains('=') {
            return word.to_owned();
        }
        let (role, path) = bare.split_once('=').unwrap_or((directive, bare));
        let inside = path.trim_start_matches('/');
        match sample_file(role, path) {
            Some(content) => self.files.insert(inside.to_owned(), content),
            None if SYSTEM_DIRECTORIES
                .iter()
                .any(|directory| path.starts_with(directory)) =>
            {
                // nginx makes a state file's own directory, for the workers' user.
                let directory = Path::new(inside)
                    .ancestors()
                    .nth(if role == "state" { 2 } else { 1 })
                    .unwrap();
                self.files
                    .insert(format!("{}/.keep", directory.display()), "")
            }
            None => return word.to_owned(),
        };
        word.replace(path, &format!("%dir%/{inside}"))
    }
}

/// Content for the file that a directive or parameter reads.
fn sample_file(role: &str, path: &str) -> Option<&'static str> {
    Some(match role {
        "include" => "",
        "limit_id_secret" | "password_file" => {
            "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef\n"
        }
        "prices" => r#"{"default": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6}}"#,
        "keys" if path.contains("://") => return None,
        "keys" if path.ends_with(".pem") => &PEM.public_key,
        "keys" => {
            r#"{"keys": [{"kty": "oct", "alg": "HS256", "k": "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY"}]}"#
        }
        _ if role.ends_with("_certificate_key") => &PEM.private_key,
        _ if role.ends_with("_certificate") || role == "ca_file" => &PEM.certificate,
        _ => return None,
    })
}

struct Pem {
    private_key: String,
    public_key: String,
    certificate: String,
}

static PEM: LazyLock<Pem> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let openssl = |arguments: &str| {
        let output = Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(&dir)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "openssl {arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    let certificate = openssl(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -subj /CN=test",
    );
    Pem {
        certificate,
        private_key: openssl("pkey -in key"),
        public_key: openssl("pkey -in key -pubout"),
    }
});
