//! nginx's own log, replayed, gives each request the status that nginx gave it.

use super::{command, text_of};
use fastrand::Rng;
use limit_id_tests::{Config, Example, Nginx, Reply, Request, wait_until};

/// With the status and the zone, or with `-` in the zone's place.
fn logging(last: &str, more: &str) -> String {
    format!(
        "log_format all '$msec $request_time $remote_addr $host \"$request\" $status \"$uri\" {more} {last}';
         access_log all.log all;"
    )
}

const OURS: &str = "$limit_id_status $limit_id_name";

#[track_caller]
fn assert_agreement(nginx: &Nginx, count: usize, context: &str) -> Vec<String> {
    let logged = nginx.wait_for_lines("all.log", count);
    let replayed = text_of(
        command()
            .args(["replay", "nginx.conf", "all.log", "--each"])
            .current_dir(nginx.dir())
            .output()
            .unwrap(),
    );
    let end = |line: &str| {
        line.rsplit(' ')
            .take(2)
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    assert_eq!(replayed.lines().count(), count);
    for (logged, replayed) in logged.iter().zip(replayed.lines()) {
        let from = usize::from(logged.ends_with(" stock"));
        assert_eq!(
            end(logged)[from..],
            end(replayed)[from..],
            "{logged}\n{replayed}\n{context}"
        );
    }
    logged.iter().map(|line| end(line).remove(1)).collect()
}

fn pick<'t>(random: &mut Rng, choices: &[&'t str]) -> &'t str {
    random.choice(choices).unwrap()
}

/// Servers and locations of every kind, each with what `limits` gives.
fn servers(random: &mut Rng, limits: fn(&mut Rng) -> String) -> String {
    let text = "% server { %listen%; server_name .one.test; %
            if ($arg_go = away) { return 204; }
            rewrite ^/old/(.*)$ /api/$1;
            location / { % proxy_pass http://%upstream%; }
            location = /exact { % proxy_pass http://%upstream%; }
            location /api/ { % set $kind api; proxy_pass http://%upstream%;
                location ~ /(?<kind>slow|fast)$ { % proxy_pass http://%upstream%; }
            }
            location ^~ /static/ { % proxy_pass http://%upstream%; }
            location ~* \\.php$ { % if ($request_method != GET) { return 405; } proxy_pass http://%upstream%; }
            location /ping { % return 200; }
            location /moved { % rewrite ^ /exact last; }
            location /app/ { % try_files $uri /index.php?$args; }
            location /named/ { % try_files $uri @named; }
            location @named { % proxy_pass http://%upstream%; }
            location /hidden { % internal; }
        }
        server { listen %address%; server_name ~^two\\d; % location / { % proxy_pass http://%upstream%; } }";
    let mut parts = text.split("% ").flat_map(|part| part.split("%\n"));
    let fill = |text: String, part: &str| {
        if text.ends_with(|it: char| it.is_alphabetic()) {
            text + "% " + part
        } else {
            text + &limits(random) + part
        }
    };
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, fill)
}

fn send_traffic(nginx: &Nginx, random: &mut Rng, count: usize) {
    nginx.upstream().reply_with(|request| {
        Reply::status(request.headers.get("Want").unwrap().parse().unwrap())
            .header("Cost", &(request.path.len() % 4).to_string())
    });
    let paths = "/ /exact /api /api/a /api/slow /api/fast /api/b.php /old/slow /static/c.php /D.PHP /ping /moved /app/e /named/f \
                 /hidden /?go=away /%65xact //api/../exact";
    for _ in 0..count {
        let request = Request::new(
            pick(random, &["GET", "GET", "POST"]),
            pick(random, &paths.split(' ').collect::<Vec<_>>()),
        )
        .header(
            "Host",
            pick(
                random,
                &["one.test", "a.one.test:80", "two2.test", "other.test"],
            ),
        )
        .header("User", pick(random, &["ann", "bob", "p\"ro", ""]))
        .header("Want", pick(random, &["200", "200", "404", "500"]));
        nginx.send(request.from_address(pick(random, &["127.0.4.1", "127.0.4.2", "127.0.1.3"])));
    }
}

#[test]
fn over_random_configs_of_ours() {
    let limits = |random: &mut Rng| {
        let lines = [
            "zone=rate burst=9 nodelay|zone=rate burst=20 nodelay dry_run|zone=rate off",
            "zone=plan|zone=plan refund=5xx|zone=plan cost=2 if=$outside|zone=plan settle=$upstream_http_cost",
            "zone=probes count=404|zone=probes count=5xx dry_run",
            "zone=paths",
            "zone=kinds|zone=kinds refund=404",
        ];
        let mut line = |choices: &str| {
            (random.u8(..4) == 0).then(|| {
                format!(
                    "limit_id {}; ",
                    pick(random, &choices.split('|').collect::<Vec<_>>())
                )
            })
        };
        lines.into_iter().filter_map(&mut line).collect()
    };
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let http = format!(
            "{} limit_id_stock_rules {}; uninitialized_variable_warn off;
             limit_id_key $caller $http_user ip=24/64;
             map $http_user $plan {{ default 8/1h; ~^p.ro 20/1h; bob off; }}
             geo $outside {{ default 1; 127.0.1.0/24 0; }}
             limit_id_zone $binary_remote_addr zone=rate:1m rate=1r/h;
             limit_id_zone $caller zone=plan:1m quota=$plan;
             limit_id_zone $caller zone=probes:1m quota=3/1h sliding ban=2h;
             limit_id_zone $caller zone=paths:1m quota=5/3h distinct=$uri after_auth;
             limit_id_zone $kind$request_method zone=kinds:1m quota=15/4h;
             {}",
            logging(OURS, "\"$http_user\" \"$upstream_http_cost\""),
            ["off", "off", "on"][seed as usize % 3],
            servers(&mut random, limits)
        );
        let nginx = Nginx::start(&*http);
        send_traffic(&nginx, &mut random, 250);
        assert!(
            assert_agreement(&nginx, 250, &http)
                .iter()
                .any(|it| it.starts_with("REJECTED"))
        );
    }
}

#[test]
fn over_random_configs_of_stock() {
    let limits = |random: &mut Rng| {
        let lines = [
            "limit_req zone=a burst=9 nodelay;",
            "limit_req zone=b burst=14 nodelay;",
            "limit_req_dry_run on;",
        ];
        lines
            .into_iter()
            .zip([3, 3, 9])
            .filter(|(_, odds)| random.u8(..odds) == 0)
            .map(|(line, _)| line)
            .collect()
    };
    for seed in 0..8 {
        let mut random = Rng::with_seed(seed);
        let zones = "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/m; limit_req_zone $binary_remote_addr zone=b:1m rate=1r/m;";
        let http = format!(
            "{} {zones} {}",
            logging("$limit_req_status stock", ""),
            servers(&mut random, limits)
        );
        let nginx = Config::new(&*http).without_module().start();
        send_traffic(&nginx, &mut random, 200);
        assert!(
            assert_agreement(&nginx, 200, &http)
                .iter()
                .any(|it| it.starts_with("REJECTED"))
        );
    }
}

#[test]
fn over_an_example_whose_keys_are_logged_as_labels() {
    let edit = format!("http {{ {}", logging(OURS, "\"$recipient\""));
    let example = Example::start_edited("signup.conf", &[("http {", &edit)]);
    for number in 0..30 {
        let request = Request::post(
            "/signup",
            format!(r#"{{"email": "user{}@example.org"}}"#, number % 4),
        );
        example.nginx.send(
            request
                .header("Content-Type", "application/json")
                .from_address(&format!("127.0.4.{}", number + 1)),
        );
    }
    assert!(assert_agreement(&example.nginx, 30, "").contains(&"REJECTED".to_owned()));
}

#[test]
fn with_slots_a_queue_and_a_delay() {
    let nginx = Nginx::start(format!(
        "{} limit_id_zone all zone=slots:1m concurrent=2; limit_id_zone all zone=rate:1m rate=1r/s;
         server {{
             %listen%;
             location / {{ limit_id zone=slots queue=1m max_queue=1; proxy_pass http://%upstream%; }}
             location /now {{ limit_id zone=slots; proxy_pass http://%upstream%; }}
             location /rate {{ limit_id zone=rate burst=1; empty_gif; }}
             location /limits/ {{ access_log off; limit_id_api; }}
         }}",
        logging(OURS, "$limit_id_wait")
    ));
    nginx.upstream().reply_with(|_| Reply::ok().held());
    // The log tells only milliseconds apart.
    let pause = || std::thread::sleep(std::time::Duration::from_millis(5));
    let mut open = vec![nginx.begin_held("/"), nginx.begin_held("/")];
    pause();
    open.push(nginx.begin("/"));
    wait_until("a waiter", || {
        nginx.send("/limits/zones/slots").json()["queue"]["depth"] == 1
    });
    pause();
    assert_eq!(
        [
            nginx.status("/"),
            nginx.status("/now"),
            nginx.status("/rate"),
            nginx.status("/rate")
        ],
        [429, 429, 200, 200]
    );
    pause();
    nginx.upstream().reply_with(|_| Reply::ok());
    nginx.upstream().release();
    let statuses = assert_agreement(&nginx, 7, "");
    assert!(
        statuses.iter().filter(|it| *it == "REJECTED").count() == 2
            && statuses.contains(&"DELAYED".to_owned())
    );
}
