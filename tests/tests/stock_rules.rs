//! With `limit_id_stock_rules on`, a renamed config refuses the requests that stock refuses.

use limit_id_tests::{Nginx, Reply, Request};

const CONFIGS: usize = 60;
const LOCATIONS: usize = 4;

fn limits(random: &mut fastrand::Rng) -> String {
    let mut lines = String::new();
    for zone in ["a", "b"] {
        if random.u8(..3) == 0 {
            lines += &format!(
                "limit_req zone={zone}%n% burst={} nodelay; ",
                random.u8(1..5)
            );
        }
        if random.u8(..6) == 0 {
            lines += &format!("limit_conn held_{zone}%n% {}; ", random.u8(1..3));
        }
    }
    lines
        + if random.u8(..12) == 0 {
            "limit_req_dry_run on; limit_conn_dry_run on;"
        } else {
            ""
        }
}

/// Each location answers, or leads to a later one.
fn server(random: &mut fastrand::Rng) -> String {
    let mut text = limits(random);
    for place in 0..LOCATIONS {
        let next = place + 1;
        let answers = [
            "empty_gif;".to_owned(),
            "proxy_pass http://%upstream%;".to_owned(),
            "return 200 ok;".to_owned(),
            "rewrite ^ /elsewhere permanent;".to_owned(),
            "if ($arg_b) { return 204; } empty_gif;".to_owned(),
            format!("try_files /missing /{next}?$args;"),
            "try_files /missing @app;".to_owned(),
            "error_page 404 = @app;".to_owned(),
            format!("error_page 404 /{next}?$args; return 404;"),
            format!("rewrite ^ /{next} last;"),
        ];
        let answer = &answers[random.usize(..if next < LOCATIONS { answers.len() } else { 5 })];
        text += &format!("location /{place} {{ {} {answer} }}", limits(random));
    }
    text + &format!(
        "location @app {{ {} proxy_pass http://%upstream%; }}
         location /hold {{ limit_conn held_a%n% 9; limit_conn held_b%n% 9; proxy_pass http://%upstream%; }}",
        limits(random)
    )
}

const ZONES: &str = "limit_req_zone $arg_a zone=a%n%:32k rate=1r/m; limit_conn_zone $arg_a zone=held_a%n%:32k;
                     limit_req_zone $arg_b zone=b%n%:32k rate=1r/m; limit_conn_zone $arg_b zone=held_b%n%:32k;";

/// As the manual says.
fn renamed(stock: &str) -> String {
    let line = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [ref before @ .., "limit_conn", zone, limit] => {
            format!(
                "{} limit_id zone={zone} concurrent={limit};",
                before.join(" ")
            )
        }
        ["limit_conn_zone", key, zone] => format!("limit_id_zone {key} {zone} concurrent=1;"),
        ["limit_conn_dry_run", _] => String::new(),
        _ => format!("{};", line.replace("limit_req", "limit_id")),
    };
    stock
        .split(';')
        .map(line)
        .collect::<String>()
        .trim_end_matches(';')
        .to_owned()
}

#[test]
fn random_configs_refuse_the_same_requests_as_stock() {
    let mut random = fastrand::Rng::with_seed(12);
    let servers: Vec<String> = (0..CONFIGS).map(|_| server(&mut random)).collect();
    let mut http =
        "limit_id_stock_rules on; limit_req_status 429; limit_conn_status 429; server { %listen%; }".to_owned();
    for (number, server) in servers.iter().enumerate() {
        let stock = format!("{ZONES} server {{ listen %address%; server_name n%n%; {server} }}");
        http += &(stock.replace("%n%", &format!("s{number}"))
            + &renamed(&stock).replace("%n%", &format!("o{number}")));
    }
    let nginx = Nginx::start(http);
    nginx.upstream().reply_with(|request| {
        if request.path.starts_with("/hold") {
            Reply::ok().held()
        } else {
            Reply::ok()
        }
    });
    let mut refusals = 0;
    for (number, server) in servers.iter().enumerate() {
        let both = |path: &str| {
            ["s", "o"].map(|side| Request::get(path).header("Host", &format!("n{side}{number}")))
        };
        let _held = both("/hold?a=1&b=1").map(|request| nginx.begin_held(request));
        for _ in 0..40 {
            let [a, b] = [(); 2].map(|()| ["", "1", "2"][random.usize(..3)]);
            let path = format!("/{}?a={a}&b={b}", random.usize(..LOCATIONS));
            let [stock, ours] = both(&path).map(|request| nginx.status(request));
            assert_eq!(ours, stock, "{path} in {server}");
            refusals += usize::from(stock == 429);
        }
        nginx.upstream().release();
    }
    assert!(refusals > 4 * CONFIGS, "{refusals}");
}

#[test]
fn a_delayed_request_holds_no_slot_yet() {
    let nginx = Nginx::start(
        "limit_id_stock_rules on;
         limit_id_zone $arg_slow zone=pace:64k rate=1r/h;
         limit_id_zone all zone=slots:64k concurrent=1;
         server { %listen%; location / { limit_id zone=pace burst=1; limit_id zone=slots; empty_gif; } }",
    );
    assert_eq!(nginx.status("/?slow=1"), 200);
    let _delayed = nginx.begin("/?slow=1");
    nginx.wait_for_log("delaying request");
    assert_eq!(nginx.status("/"), 200);
}
