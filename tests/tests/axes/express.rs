//! Whatever mailbox a real Express application writes to, we charged it or refused the request.
//!
//! `EXPRESS_CASES` and `EXPRESS_SEED` make the run longer, or another.

mod generate;

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use limit_id_tests::body::json_email;
use limit_id_tests::{Nginx, repository_root};

/// The application in `tests/node/express.js`. It ends when its standard input closes.
struct Express {
    process: Child,
    port: u16,
}

impl Express {
    fn start() -> Self {
        let directory = repository_root().join("tests/node");
        assert!(
            directory.join("node_modules").exists(),
            "Express is not installed: run scripts/test"
        );
        let mut node = Command::new("node");
        let mut process = node
            .arg(directory.join("express.js"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("node");
        let port = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next()
            .expect("Express did not start");
        Self {
            process,
            port: port.unwrap().parse().unwrap(),
        }
    }
}

impl Drop for Express {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Nodemailer also passes on text that no mail server would deliver.
fn is_deliverable(address: &str) -> bool {
    let Some((local, domain)) = address.split_once('@') else {
        return false;
    };
    let is_dotted = |text: &str, others: &str| {
        text.split('.').all(|atom| {
            !atom.is_empty()
                && atom
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || others.contains(letter))
        })
    };
    // No domain can be registered with the characters that the generator's edits put in such a
    // label.
    !domain.contains("xn--")
        && is_dotted(local, "!#$%&'*+-/=?^_`{|}~")
        && is_dotted(domain.strip_suffix('.').unwrap_or(domain), "-")
}

#[test]
fn every_mailbox_that_express_writes_to_was_charged() {
    let express = Express::start();
    let nginx = Nginx::start(format!(
        "limit_id_key $to json=/email json=/user/email form=email form=user[email] as=email;
         limit_id_zone $to zone=inbox:32m quota=1/1h;
         upstream express {{ server 127.0.0.1:{}; keepalive 1; }}
         server {{
             %listen%;
             access_log off;
             limit_id zone=inbox;
             location /signup {{ proxy_http_version 1.1; proxy_set_header Connection ''; proxy_pass http://express; }}
             location /probe {{ proxy_pass http://%upstream%; }}
         }}",
        express.port
    ));
    let (cases, mut random) = (
        setting("EXPRESS_CASES", 2000),
        fastrand::Rng::with_seed(setting("EXPRESS_SEED", 1)),
    );
    let (mut charged, mut refused, mut missed) = (0, 0, Vec::new());
    let mut prober = nginx.connect();
    for case in 0..cases {
        let request = generate::request(&mut random, case);
        let response = nginx.send(&request);
        refused += u64::from(response.status == 400);
        if response.status != 200 {
            continue;
        }
        let mailboxes: Vec<String> = serde_json::from_slice(&response.body).unwrap();
        for mailbox in mailboxes.iter().filter(|mailbox| is_deliverable(mailbox)) {
            match prober.send(json_email("/probe", mailbox)).status {
                429 => charged += 1,
                _ => missed.push(format!(
                    "{mailbox} in {}",
                    request.to_bytes().escape_ascii()
                )),
            }
        }
    }
    println!(
        "{cases} requests: {refused} refused as unreadable, {charged} mailboxes charged, {} missed",
        missed.len()
    );
    assert!(missed.is_empty(), "not charged:\n{}", missed.join("\n"));
    assert!(
        charged > cases / 4,
        "too few requests reached a mailbox to show anything"
    );
}
