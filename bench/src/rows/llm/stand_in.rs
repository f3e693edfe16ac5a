//! A model that streams events of the size and shape of OpenAI's.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use limit_id_tests::PATIENCE;
use serde_json::{Value, json};

use crate::Result;

const WORDS: [&str; 7] = [" the", " budget", ",", " of", " each", " caller", ".\\n"];
const HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n";

pub fn post(call: &Value) -> String {
    let (body, headers) = (
        call.to_string(),
        "Host: bench\r\nAuthorization: Bearer sk-alice\r\nContent-Type: application/json",
    );
    format!(
        "POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub fn chat() -> Value {
    json!({"model": "small", "stream": true, "max_tokens": 200, "messages": [{"role": "user", "content": "Tell me a story."}]})
}

/// OpenAI pads each event with a few random letters.
fn event(number: usize, choices: &str, usage: &str) -> String {
    const LETTERS: &str = "Qw3rTy7uIo0pAs2dFg5hJk8lZx1cVb4nM6qW9eRtYUiOPaSDfGHjKLzXCvBNm";
    let padding = &LETTERS[number * 13 % 45..][..1 + number % 14];
    format!(
        "data: {{\"id\":\"chatcmpl-0123456789abcdefghijklmnopqrs\",\"object\":\"chat.completion.chunk\",\
         \"created\":1798761600,\"model\":\"small-2027-01-01\",\"service_tier\":\"default\",\
         \"system_fingerprint\":\"fp_0123456789\",\"choices\":[{choices}],\"usage\":{usage},\"obfuscation\":\"{padding}\"}}\n\n"
    )
}

pub fn word(number: usize) -> String {
    let word = WORDS[number % WORDS.len()];
    event(
        number,
        &format!(
            r#"{{"index":0,"delta":{{"content":"{word}"}},"logprobs":null,"finish_reason":null}}"#
        ),
        "null",
    )
}

fn send_chunk(mut socket: &TcpStream, text: &str) -> std::io::Result<()> {
    socket.write_all(format!("{:x}\r\n{text}\r\n", text.len()).as_bytes())
}

fn read_through(reader: &mut impl BufRead, is_last: impl Fn(&str) -> bool) -> Result<String> {
    let mut text = String::new();
    while !is_last(&text) {
        if reader.read_line(&mut text)? == 0 {
            return Err(format!("a connection closed after {text:?}").into());
        }
    }
    Ok(text)
}

/// Reads a call, and sends the head of its stream.
fn answer(socket: &TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(socket);
    let head = read_through(&mut reader, |text| text.ends_with("\r\n\r\n"))?.to_ascii_lowercase();
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "))
        .unwrap_or("0")
        .parse()?;
    reader.read_exact(&mut vec![0; length])?;
    Ok(reader.get_mut().write_all(HEAD.as_bytes())?)
}

pub struct StandIn(TcpListener);

/// Both ends of one call through nginx.
pub struct Stream {
    model: TcpStream,
    client: BufReader<TcpStream>,
}

impl StandIn {
    pub fn listen() -> Result<Self> {
        Ok(Self(TcpListener::bind("127.0.0.1:0")?))
    }

    pub fn url(&self) -> String {
        self.0
            .local_addr()
            .map(|address| format!("http://{address}"))
            .unwrap_or_default()
    }

    pub fn proxy_pass(&self) -> String {
        format!(
            "proxy_buffering off; proxy_http_version 1.1; proxy_read_timeout 10m; proxy_pass {};",
            self.url()
        )
    }

    pub fn open_stream(&self, nginx: SocketAddr) -> Result<Stream> {
        let mut client = TcpStream::connect(nginx)?;
        client.set_read_timeout(Some(PATIENCE))?;
        client.write_all(post(&chat()).as_bytes())?;
        let (model, _) = self.0.accept()?;
        answer(&model).map(|()| Stream {
            model,
            client: BufReader::new(client),
        })
    }

    /// From now on answers each call with so many words, this far apart.
    pub fn serve(self, words: usize, pause: Duration) {
        let stream = move |socket: TcpStream| -> Result<()> {
            answer(&socket)?;
            for number in 0..words {
                send_chunk(&socket, &word(number))?;
                thread::sleep(pause);
            }
            let usage = json!({"prompt_tokens": 12, "completion_tokens": words, "total_tokens": 12 + words});
            let stop = event(
                0,
                r#"{"index":0,"delta":{},"finish_reason":"stop"}"#,
                "null",
            );
            let rest = [
                &stop,
                &event(1, "", &usage.to_string()),
                "data: [DONE]\n\n",
                "",
            ];
            Ok(rest
                .into_iter()
                .try_for_each(|text| send_chunk(&socket, text))?)
        };
        // A call that fails shows at its client.
        thread::spawn(move || {
            self.0
                .incoming()
                .flatten()
                .for_each(|socket| _ = thread::spawn(move || _ = stream(socket)))
        });
    }
}

impl Stream {
    pub fn pass_event(&mut self, event: &str) -> Result<()> {
        send_chunk(&self.model, event)?;
        read_through(&mut self.client, |text| text.ends_with("}\n\n\r\n")).map(drop)
    }
}
