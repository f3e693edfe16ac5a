use crate::Nginx;
use crate::site::{LOAD_MODULE, Site};

/// A distribution's nginx has absolute defaults for these and the pid file, which all tests would
/// share.
const OWN_PATHS: &str = "access_log access.log; client_body_temp_path body_temp; proxy_temp_path proxy_temp;
                         fastcgi_temp_path fastcgi_temp; uwsgi_temp_path uwsgi_temp; scgi_temp_path scgi_temp;";

/// What an nginx is started with. A `&str` converts into one, as the inside of `http {}`.
///
/// These placeholders are filled in, in the config and in its files:
///
/// | placeholder | becomes |
/// |---|---|
/// | `%listen%` | the `listen` lines of a default server, for HTTP/1.1 and cleartext HTTP/2 |
/// | `%address%` | the HTTP/1.1 address, as in `listen %address%;` for a second server |
/// | `%upstream%` | the address of [`Nginx::upstream`] |
/// | `%dir%` | the temporary directory, which is also nginx's prefix |
/// | `%module%` | the path of the module; `load_module %module%;` is dropped for an nginx that has it linked in |
#[derive(Clone)]
pub struct Config {
    text: String,
    is_whole_file: bool,
    main: String,
    pub(crate) workers: usize,
    pub(crate) files: Vec<(String, String)>,
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) loads_module: bool,
    pub(crate) has_http3: bool,
}

impl Config {
    /// `http` is the inside of the `http {}` block.
    pub fn new(http: impl Into<String>) -> Self {
        Self {
            text: http.into(),
            is_whole_file: false,
            main: String::new(),
            workers: 1,
            files: Vec::new(),
            environment: Vec::new(),
            loads_module: true,
            has_http3: false,
        }
    }

    /// A whole `nginx.conf`. It must leave out `daemon`, `pid` and temp paths, and agree with
    /// [`Config::workers`].
    pub fn whole_file(text: impl Into<String>) -> Self {
        Self {
            is_whole_file: true,
            ..Self::new(text)
        }
    }

    /// Each worker has a listening socket of its own, so connections spread over all of them.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = count;
        self
    }

    /// Adds directives to the main context.
    pub fn main(mut self, directives: &str) -> Self {
        self.main.push_str(directives);
        self
    }

    /// Sets a variable for all of nginx's processes.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self.main(&format!("env {name};"))
    }

    /// Writes a file below `%dir%` before nginx reads the config.
    pub fn file(mut self, path: &str, content: impl Into<String>) -> Self {
        self.files.push((path.to_owned(), content.into()));
        self
    }

    /// `%listen%` also serves HTTP/3. Mark the test `#[ignore = "needs an nginx with HTTP/3"]`:
    /// `scripts/test` runs ignored tests on an nginx that has it.
    pub fn http3(mut self) -> Self {
        self.has_http3 = true;
        self
    }

    /// Stock nginx alone.
    pub fn without_module(mut self) -> Self {
        self.loads_module = false;
        self
    }

    pub fn start(self) -> Nginx {
        Nginx::start(self)
    }

    /// Runs `nginx -t`, and gives what it printed, as `Err` when it refused the config.
    pub fn check(&self) -> Result<String, String> {
        let site = Site::new();
        site.write(self);
        let output = site.command().arg("-t").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr).into_owned();
        match output.status.code() {
            Some(0) => Ok(message),
            Some(1) => Err(message),
            _ => panic!("nginx -t crashed ({}): {message}", output.status),
        }
    }

    /// Asserts that `nginx -t` refuses the config, with an `[emerg]` line that holds all of
    /// `words`.
    #[track_caller]
    pub fn assert_refused(&self, words: &[&str]) {
        let Err(output) = self.check() else {
            panic!("nginx -t accepted: {}", self.text);
        };
        let error = output.lines().find(|line| line.contains("[emerg]"));
        let is_clear = error.is_some_and(|line| words.iter().all(|word| line.contains(word)));
        assert!(is_clear, "{}\nshould say {words:?}: {output}", self.text);
    }

    pub(crate) fn nginx_conf(&self) -> String {
        let Self {
            text,
            main,
            workers,
            ..
        } = self;
        if self.is_whole_file {
            let text = text.replacen("http {", &format!("http {{ {OWN_PATHS}"), 1);
            return format!("{text}\npid nginx.pid;\n{main}");
        }
        let load_module = if self.loads_module { LOAD_MODULE } else { "" };
        format!(
            "{load_module}
             worker_processes {workers};
             pid nginx.pid;
             {main}
             events {{ worker_connections 900; }}
             http {{
                 {OWN_PATHS}
                 keepalive_requests 10000000;
                 {text}
             }}"
        )
    }
}

impl From<&str> for Config {
    fn from(http: &str) -> Self {
        Self::new(http)
    }
}

impl From<String> for Config {
    fn from(http: String) -> Self {
        Self::new(http)
    }
}
