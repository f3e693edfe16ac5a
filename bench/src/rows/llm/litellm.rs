//! Whole streamed calls, through nginx and through LiteLLM's proxy.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use limit_id_tests::{Connection, Port, body, in_parallel, model, repository_root, wait_until};
use serde_json::json;

use super::gateway;
use super::stand_in::{StandIn, chat};
use crate::Result;
use crate::process::{Program, cpu_nanoseconds};
use crate::report::Figures;
use crate::server::Server;

const WORDS: usize = 100;
const CLIENTS: usize = 100;
const CALLS_EACH: usize = 2;

/// A program of the environment that `scripts/bench` has installed LiteLLM in.
pub fn program(name: &str) -> Command {
    let mut command = Command::new(repository_root().join("target/litellm/bin").join(name));
    // It would otherwise ask the internet for prices.
    command
        .env("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        .env("no_proxy", "*");
    command
}

/// The stand-in waits for `pause` after each event.
pub fn compare(pause: Duration) -> Result<Figures> {
    let (model, port, file) = (
        StandIn::listen()?,
        Port::reserve(),
        tempfile::NamedTempFile::with_suffix(".yaml")?,
    );
    let route =
        json!({"model": "openai/gpt-4o-mini", "api_base": model.url() + "/v1", "api_key": "none"});
    let settings = json!({"master_key": "sk-a-key-for-this-benchmark-alone"});
    let config = json!({"model_list": [{"model_name": "small", "litellm_params": route}], "general_settings": settings});
    std::fs::write(&file, config.to_string())?;
    let arguments = [
        "--host",
        "127.0.0.1",
        "--port",
        &port.number().to_string(),
        "--config",
    ];
    let proxy = Program::start(program("litellm").args(arguments).arg(file.path()))?;
    let nginx = gateway(&model.proxy_pass(), true, Server::start)?;
    let plain = gateway(&model.proxy_pass(), false, Server::start)?;
    model.serve(WORDS, pause);
    wait_until("LiteLLM to start", || {
        TcpStream::connect(port.address()).is_ok()
    });

    let key = settings["master_key"].as_str().unwrap_or_default();
    let theirs = calls_for_a_cpu_second(port.address(), proxy.pid(), key)?;
    let ours = calls_for_a_cpu_second(nginx.address(0), nginx.pid(), key)?;
    let plain = calls_for_a_cpu_second(plain.address(0), plain.pid(), key)?;
    let details = format!(
        "  {ours:.0} calls for a second of CPU; {plain:.0} without the module, {theirs:.1} through LiteLLM\n"
    );
    Ok(Figures {
        details,
        ..Figures::alone((ours / theirs).round())
    })
}

fn calls_for_a_cpu_second(address: SocketAddr, pid: u32, key: &str) -> Result<f64> {
    let request = body::json(model::CHAT, chat().to_string()).bearer(key);
    let send = |calls| {
        in_parallel(CLIENTS, |_| {
            let mut connection = Connection::open(address);
            for response in std::iter::repeat_with(|| connection.send(&request)).take(calls) {
                assert!(
                    response.text().matches("\"content\"").count() >= WORDS,
                    "{}",
                    response.text()
                );
            }
        })
    };
    send(1);
    let before = cpu_nanoseconds(pid)?;
    send(CALLS_EACH);
    Ok((CLIENTS * CALLS_EACH) as f64 * 1e9 / (cpu_nanoseconds(pid)? - before))
}
