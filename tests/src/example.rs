use std::fs;

use crate::{Config, Nginx, Port, Request, repository_root};

/// A config from `nginx-conf/`, in front of the harness's upstream.
pub struct Example {
    pub nginx: Nginx,
    _stand_in_port: Port,
}

impl Example {
    pub fn start(name: &str) -> Self {
        Self::start_edited(name, &[])
    }

    /// In front of the example's own stand-in application, as `scripts/run` serves it.
    pub fn start_with_stand_in(name: &str) -> Self {
        Self::start_edited(name, &[("server %upstream%;", "server %stand_in%;")])
    }

    /// With its stand-in and its rates, and on every version of HTTP. Only addresses and paths
    /// change.
    pub fn start_with_http3(name: &str) -> Self {
        let stand_in_port = Port::reserve();
        let text = Self::file(name)
            .replace("modules/ngx_http_limit_id_module.so", "%module%")
            .replace("worker_processes auto;", "")
            .replace("listen 127.0.0.1:8080;", "%listen%;")
            .replace("127.0.0.1:8081", &stand_in_port.address().to_string());
        let config = Config::whole_file(text)
            .main("worker_processes 2;")
            .workers(2)
            .http3();
        Self {
            nginx: config.start(),
            _stand_in_port: stand_in_port,
        }
    }

    pub fn start_edited(name: &str, edits: &[(&str, &str)]) -> Self {
        let stand_in_port = Port::reserve();
        let for_the_harness = [
            ("modules/ngx_http_limit_id_module.so", "%module%"),
            ("worker_processes auto;", "worker_processes 2;"),
            ("listen 127.0.0.1:8080;", "%listen%;"),
            ("server 127.0.0.1:8081;", "server %upstream%;"),
            ("listen 127.0.0.1:8081;", "listen %stand_in%;"),
        ];
        // So that counts do not depend on how quick the machine is.
        let mut text = Self::file(name).replace("r/s;", "r/d;");
        for (from, to) in for_the_harness.iter().chain(edits) {
            assert!(text.contains(from), "{name} has no {from:?}");
            text = text.replace(from, to);
        }
        let text = text.replace("%stand_in%", &stand_in_port.address().to_string());
        let with_file = |config: Config, name| config.file(name, Self::file(name));
        let config = ["jwks.json", "prices.json"]
            .into_iter()
            .fold(Config::whole_file(text).workers(2), with_file);
        Self {
            nginx: config.start(),
            _stand_in_port: stand_in_port,
        }
    }

    /// The text of a file in `nginx-conf/`.
    pub fn file(name: &str) -> String {
        fs::read_to_string(repository_root().join("nginx-conf").join(name)).unwrap()
    }

    /// Sends `request(0)`, `request(1)` and so on. Gives how many passed, and the zone that then
    /// refused.
    pub fn run_into_limit(&self, request: impl Fn(usize) -> Request) -> (usize, String) {
        for passed in 0..1000 {
            if let Some(zone) = self.nginx.send(request(passed)).refused_by() {
                return (passed, zone.to_owned());
            }
        }
        panic!("no limit refused");
    }
}
