//! What it costs to take a key from a body, or from a verified token.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use limit_id_tests::body::{FORM, JSON, MULTIPART};
use limit_id_tests::token;
use serde_json::json;

use super::Row;
use super::instructions::{compare_in, figures};
use crate::callgrind::{Callgrind, Load};
use crate::client::{Connection, Outcome};
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Options, Result};

pub const ROWS: &[Row] = &[
    Row {
        name: "json-body",
        description: "a mail address from a 1 KiB JSON contact form of 12 fields, over proxying the same request",
        unit: "instructions",
        target: Target::AtMost {
            must: 15_000.0,
            goal: 15_000.0,
        },
        measure: |options| json_body("json-body", |_| CONTACT_FORM.request(1024), options),
    },
    Row {
        name: "json-dense",
        description: "the same from 1 KiB of JSON that is all short fields, about 40 of them",
        unit: "instructions",
        target: Target::AtMost {
            must: 21_000.0,
            goal: 8000.0,
        },
        measure: |options| json_body("json-dense", |_| JSON_BODY.request(1024), options),
    },
    Row {
        name: "body-growth",
        description: "time per byte to take in and read a 1 MiB body, over that of 100 KiB, in the worst format",
        unit: "ratio",
        target: Target::AtMost {
            must: 1.5,
            goal: 1.2,
        },
        measure: body_growth,
    },
    Row {
        name: "cached-jwt",
        description: "one limit on the subject of a cached JWT; in stock's column, that token as a plain credential",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 2.0,
            goal: 2.0,
        },
        measure: cached_jwt,
    },
    Row {
        name: "forged-jwt",
        description: "a forged JWT from an address that is refused; in stock's column, without a limit on tokens",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 5.0,
            goal: 2.0,
        },
        measure: forged_jwt,
    },
];

const PROXY: Limiter = Limiter {
    http: "upstream application { server unix:application.socket; keepalive 1; keepalive_requests 100000000; }
           server { listen unix:application.socket; return 200 ok; }
           proxy_http_version 1.1;
           proxy_set_header Connection '';",
    location: "location /signup { proxy_pass http://application; }",
};

const PROXY_WITH_KEY: Limiter = Limiter {
    http: "limit_id_key $to json=/email form=email as=email required;
           limit_id_zone $to zone=inbox:10m rate=1000000r/s;",
    location: "location /signup { limit_id zone=inbox burst=1000000 nodelay; proxy_pass http://application; }",
};

/// A body that repeats `field` up to its size, and ends with the address.
struct Format {
    name: &'static str,
    content_type: &'static str,
    start: &'static str,
    field: fn(number: usize) -> String,
    /// Before and after the padding that makes the size exact.
    end: [&'static str; 2],
}

const CONTACT_FORM: Format = Format {
    name: "contact form",
    content_type: JSON,
    start: r#"{"name":"Sam Doe","company":"Example Ltd","phone":"+31 20 555 0199","newsletter":true,"employees":40,
"locale":"en-GB","address":{"city":"Amsterdam","zip":"1012 AB"},"subject":"A question","message":""#,
    field: |_| r"A sentence of the message that the user typed, and then a line break.\n".into(),
    end: ["", r#"","email":"Sam.Doe+news@example.com"}"#],
};

const JSON_BODY: Format = Format {
    name: "JSON",
    content_type: JSON,
    start: "{",
    field: |number| match number % 4 {
        0 => format!(r#""address_{number}":{{"city":"Amsterdam","zip":"1012 AB"}},"#),
        1 => format!(r#""count_{number}":{},"#, number * 37),
        _ => format!(r#""answer_{number}":"A few words that the user typed.","#),
    },
    end: [r#""note":""#, r#"","email":"Sam.Doe+news@example.com"}"#],
};

const FORM_BODY: Format = Format {
    name: "form",
    content_type: FORM,
    start: "",
    field: |number| format!("answer_{number}=A+few+words%2C+as+the+user+typed+them.&"),
    end: ["note=", "&email=Sam.Doe%2Bnews%40example.com"],
};

const MULTIPART_BODY: Format = Format {
    name: "multipart",
    content_type: MULTIPART,
    start: "",
    field: |number| {
        let text = "A line that the user typed.\r\n".repeat(60);
        format!(
            "--B0\r\nContent-Disposition: form-data; name=\"answer_{number}\"\r\n\r\n{text}\r\n"
        )
    },
    end: [
        "--B0\r\nContent-Disposition: form-data; name=\"note\"\r\n\r\n",
        "\r\n--B0\r\nContent-Disposition: form-data; name=\"email\"\r\n\r\nSam.Doe+news@example.com\r\n--B0--\r\n",
    ],
};

impl Format {
    fn request(&self, size: usize) -> String {
        let (mut body, [before, after]) = (self.start.to_owned(), self.end);
        let room = size - before.len() - after.len();
        for field in (0..).map(self.field) {
            if body.len() + field.len() > room {
                break;
            }
            body += &field;
        }
        let (content_type, padding) = (self.content_type, "x".repeat(room - body.len()));
        let headers =
            format!("Host: bench\r\nContent-Type: {content_type}\r\nContent-Length: {size}");
        format!("POST /signup HTTP/1.1\r\n{headers}\r\n\r\n{body}{before}{padding}{after}")
    }
}

fn json_body(name: &str, request: fn(usize) -> String, options: &Options) -> Result<Figures> {
    let load = Load {
        keys: 1,
        request,
        outcome: Outcome::Passed,
    };
    let mut nginx = Callgrind::start(&Config::new(&[PROXY, PROXY_WITH_KEY]), options)?;
    let baseline = nginx.measure(0, load, &format!("{name}.baseline"))?;
    Ok(figures(
        &nginx
            .measure(1, load, &format!("{name}.ours"))?
            .added_over(&baseline),
        options,
    ))
}

fn body_growth(_: &Options) -> Result<Figures> {
    // With no upstream, whose share of the time would hide some of ours.
    let location = "location /signup { limit_id zone=inbox burst=1000000 nodelay; return 200 ok; }";
    let nginx = Server::start(&Config::new(&[Limiter {
        location,
        ..PROXY_WITH_KEY
    }]))?;
    let mut connection = nginx.connect(0)?;
    let mut figures = Figures::alone(0.0);
    for format in [JSON_BODY, FORM_BODY, MULTIPART_BODY] {
        let [small, large] = quickest_per_byte(&mut connection, &format, [100 << 10, 1 << 20])?;
        figures.ours = figures.ours.max((100.0 * large / small).round() / 100.0);
        figures.details += &format!(
            "  {}: {small:.2} ns a byte at 100 KiB, {large:.2} at 1 MiB\n",
            format.name
        );
    }
    Ok(figures)
}

/// The quickest of many tries, since other work on the machine can only add to one. The sizes take
/// turns, so that a slow spell hits both, and a turn is long enough to warm the caches.
fn quickest_per_byte(
    connection: &mut Connection,
    format: &Format,
    sizes: [usize; 2],
) -> Result<[f64; 2]> {
    let (requests, mut quickest) = (sizes.map(|size| format.request(size)), [f64::MAX; 2]);
    for turn in (0..2000).map(|request| request / 25 % 2) {
        let start = Instant::now();
        connection.send(&requests[turn])?;
        if connection.receive()? == Outcome::Refused {
            return Err("a request was refused".into());
        }
        quickest[turn] = quickest[turn].min(start.elapsed().as_nanos() as f64 / sizes[turn] as f64);
    }
    Ok(quickest)
}

fn cached_jwt(options: &Options) -> Result<Figures> {
    let keys = tempfile::NamedTempFile::new()?;
    std::fs::write(&keys, token::KEYS)?;
    // `required`, so that a token which failed to verify could not pass for a cheap one.
    let by_subject = format!(
        "limit_id_jwt keys={};
         limit_id_key $subject $limit_id_jwt_sub required;
         limit_id_zone $subject zone=subject:10m rate=1000000r/s;",
        keys.path().display()
    );
    let limiters = [
        Limiter::NONE,
        Limiter {
            http: "limit_id_key $token authorization;
                   limit_id_zone $token zone=token:10m rate=1000000r/s;",
            location: "limit_id zone=token burst=1000000 nodelay;",
        },
        Limiter {
            http: &by_subject,
            location: "limit_id zone=subject burst=1000000 nodelay;",
        },
    ];
    let load = Load {
        keys: 1,
        request: jwt_request,
        outcome: Outcome::Passed,
    };
    let mut nginx = Callgrind::start(&Config::new(&limiters), options)?;
    let baseline = nginx.measure(0, load, "cached-jwt.baseline")?;
    let plain = nginx
        .measure(1, load, "cached-jwt.plain")?
        .added_over(&baseline);
    let ours = nginx
        .measure(2, load, "cached-jwt.ours")?
        .added_over(&baseline);
    Ok(Figures {
        stock: Some(plain.instructions()),
        ..figures(&ours, options)
    })
}

/// A short token, since the plain credential's cost grows with its length and the cache's does not.
fn jwt_request(key: usize) -> String {
    let token = token::signed(
        &json!({ "sub": format!("user-{key:08}"), "plan": "pro", "exp": 4_102_444_800_u64 }),
    );
    format!("GET / HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n\r\n")
}

fn forged_jwt(options: &Options) -> Result<Figures> {
    let keys = tempfile::NamedTempFile::new()?;
    std::fs::write(&keys, token::KEYS)?;
    let http = format!(
        "limit_id_jwt keys={};
         limit_id_key $address ip;
         limit_id_key $subject $limit_id_jwt_sub ip;
         limit_id_zone $address zone=address:1m rate=1r/d;
         limit_id_zone $subject zone=subject:1m rate=1000000r/s;",
        keys.path().display()
    );
    let limiters = [
        Limiter::NONE,
        Limiter {
            http: "",
            location: "limit_id zone=address;",
        },
        Limiter {
            http: &http,
            location: "limit_id zone=address; limit_id zone=subject burst=9 nodelay;",
        },
    ];
    let request = |_| {
        static SENT: AtomicUsize = AtomicUsize::new(0);
        let token = token::forged(&json!({ "sub": SENT.fetch_add(1, Relaxed) }));
        format!("GET / HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n\r\n")
    };
    compare_in(
        &Config::new(&limiters),
        "forged-jwt",
        Load {
            keys: 1,
            request,
            outcome: Outcome::Refused,
        },
        options,
    )
}
