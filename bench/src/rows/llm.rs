//! What it costs to meter calls to a model, and how good the estimate of their input is.

mod estimate;
mod litellm;
mod stand_in;

use std::time::{Duration, Instant};

use serde_json::json;

use super::Row;
use crate::callgrind::Callgrind;
use crate::client::Outcome;
use crate::process::{allow_many_descriptors, resident_bytes};
use crate::report::{Figures, Target};
use crate::server::{Config, Limiter, Server};
use crate::{Options, Result};
use stand_in::{StandIn, post, word};

pub const ROWS: &[Row] = &[
    Row {
        name: "llm-event",
        description: "a streamed event in OpenAI's shape; in stock's column, through an nginx without the module",
        unit: "instructions",
        target: Target::RatioAtMost {
            must: 1.5,
            goal: 1.15,
        },
        measure: |options| event("llm-event", word, options),
    },
    Row {
        name: "llm-event-new",
        description: "the same for events that each start differently, and so are parsed whole",
        unit: "instructions",
        target: Target::None,
        measure: |options| {
            event(
                "llm-event-new",
                |number| word(number).replace("0123", &number.to_string()),
                options,
            )
        },
    },
    Row {
        name: "llm-litellm",
        description: "streamed calls of 100 events for a second of CPU, over those of LiteLLM's proxy",
        unit: "times",
        target: Target::AtLeast {
            must: 50.0,
            goal: 200.0,
        },
        measure: |_| litellm::compare(Duration::ZERO),
    },
    Row {
        name: "llm-paced",
        description: "the same with 5 ms between events, so that each costs nginx its own system calls",
        unit: "times",
        target: Target::AtLeast {
            must: 50.0,
            goal: 200.0,
        },
        measure: |_| litellm::compare(Duration::from_millis(5)),
    },
    Row {
        name: "llm-memory",
        description: "what metering adds to each of 5,000 open streams",
        unit: "bytes",
        target: Target::AtMost {
            must: 8192.0,
            goal: 2048.0,
        },
        measure: |_| memory(),
    },
    Row {
        name: "llm-growth",
        description: "time per byte to take in and read a call of 10 MiB, over that of 1 MiB",
        unit: "ratio",
        target: Target::AtMost {
            must: 1.3,
            goal: 1.0,
        },
        measure: |_| growth(),
    },
    Row {
        name: "llm-estimate",
        description: "the worst factor between the estimate of a call's input and a real tokenizer",
        unit: "factor",
        target: Target::AtMost {
            must: 2.0,
            goal: 2.0,
        },
        measure: |_| estimate::compare(),
    },
];

const OPEN_STREAMS: usize = 5_000;

/// Lends out a config whose one server has this `content` below `/v1/`, under two budgets if it
/// `meters`.
fn gateway<T>(content: &str, meters: bool, start: impl FnOnce(&Config) -> Result<T>) -> Result<T> {
    let prices = limit_id_tests::repository_root()
        .join("nginx-conf/prices.json")
        .display()
        .to_string();
    let (zones, limits) = match meters {
        false => (String::new(), ""),
        true => (
            format!(
                "limit_id_llm 'prices={prices}';
                 limit_id_key $user authorization;
                 limit_id_zone $user zone=tokens:1m quota=1000000000000/day unit=tokens;
                 limit_id_zone $user zone=spend:1m quota=1000000/day unit=usd;"
            ),
            "limit_id zone=tokens; limit_id zone=spend;",
        ),
    };
    let location =
        format!("location /v1/ {{ client_max_body_size 16m; tcp_nodelay on; {limits} {content} }}");
    let limiters = [Limiter {
        http: &zones,
        location: &location,
    }];
    start(&Config {
        load_module: meters,
        connections: 2 * OPEN_STREAMS + 100,
        ..Config::new(&limiters)
    })
}

/// Each event is sent once the client has the one before it, as from a model.
fn event(name: &str, event: fn(usize) -> String, options: &Options) -> Result<Figures> {
    let model = StandIn::listen()?;
    let [plain, ours] = [false, true].map(|meters| {
        let mut nginx = gateway(&model.proxy_pass(), meters, |config| {
            Callgrind::start(
                &Config {
                    connections: 512,
                    limiters: config.limiters.clone(),
                    ..*config
                },
                options,
            )
        })?;
        let mut stream = model.open_stream(nginx.server().address(0))?;
        let name = format!("{name}.{}", if meters { "ours" } else { "baseline" });
        nginx.profile(&name, |events| {
            (0..events).try_for_each(|number| stream.pass_event(&event(number)))
        })
    });
    let (plain, ours) = (plain?, ours?);
    let figures = Figures::compared(ours.instructions(), plain.instructions());
    let details = if options.profile_dir.is_some() {
        ours.added_over(&plain).breakdown()
    } else {
        String::new()
    };
    Ok(Figures { details, ..figures })
}

fn memory() -> Result<Figures> {
    allow_many_descriptors()?;
    let model = StandIn::listen()?;
    let [plain, ours] = [false, true].map(|meters| -> Result<f64> {
        let nginx = gateway(&model.proxy_pass(), meters, Server::start)?;
        let open = |number| {
            model
                .open_stream(nginx.address(0))
                .and_then(|mut it| it.pass_event(&word(number)).map(|()| it))
        };
        let (_first, before) = (open(0)?, resident_bytes(nginx.pid())?);
        let _streams: Vec<_> = (0..OPEN_STREAMS).map(open).collect::<Result<_>>()?;
        Ok(((resident_bytes(nginx.pid())? - before) / OPEN_STREAMS as f64).round())
    });
    let (plain, ours) = (plain?, ours?);
    Ok(Figures {
        details: format!("  {plain} bytes a stream without it, {ours} with it\n"),
        ..Figures::alone(ours - plain)
    })
}

/// The quickest of many tries, with no upstream, whose share of the time would hide some of ours.
fn growth() -> Result<Figures> {
    let nginx = gateway("return 200 ok;", true, Server::start)?;
    let message = json!({"role": "user", "content": "A sentence that the user typed, and a line break.\n".repeat(20)});
    let requests = [1 << 20, 10 << 20].map(|size: usize| {
        let messages = vec![&message; size / message.to_string().len()];
        post(&json!({"model": "small", "messages": messages}))
    });
    let (mut connection, mut quickest) = (nginx.connect(0)?, [f64::MAX; 2]);
    for turn in (0..200).map(|request| request / 10 % 2) {
        let start = Instant::now();
        connection.send(&requests[turn])?;
        if connection.receive()? == Outcome::Refused {
            return Err("a request was refused".into());
        }
        quickest[turn] =
            quickest[turn].min(start.elapsed().as_nanos() as f64 / requests[turn].len() as f64);
    }
    let [small, large] = quickest;
    let details = format!("  {small:.2} ns a byte at 1 MiB, {large:.2} at 10 MiB\n");
    Ok(Figures {
        details,
        ..Figures::alone((100.0 * large / small).round() / 100.0)
    })
}
