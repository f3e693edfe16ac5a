//! A key from the body counts what the application will read, and tells a caller nothing of others.

use limit_id_tests::body::{form, json, json_email, multipart};
use limit_id_tests::{Config, Nginx, Reply, Request, Response, in_parallel};

fn limited_by(sources: &str, limit: &str) -> Nginx {
    Config::new(format!(
        "limit_id_key $to {sources};
         limit_id_zone $to zone=inbox:64k {limit};
         server {{
             %listen%;
             limit_id zone=inbox;
             add_header X-Label $to always;
             location / {{ proxy_pass http://%upstream%; }}
         }}"
    ))
    .workers(2)
    .start()
}

const EMAIL: &str = "json=/email form=email as=email";

#[test]
fn a_hundred_addresses_post_one_mailbox_in_twenty_spellings_and_three_get_through() {
    let spellings = [
        "victim@gmail.com",
        "VICTIM@GMAIL.COM",
        " victim@gmail.com\n",
        "victim+1@gmail.com",
        "victim+a+b@gmail.com",
        "v.i.c.t.i.m@gmail.com",
        "victim@googlemail.com",
        "Vic.Tim+x@GoogleMail.com.",
        "victim@gmail.com.",
        "<victim@gmail.com>",
        "Vic Tim <victim@gmail.com>",
        "\"Tim, Vic\" <victim@gmail.com>",
        "victim@gmail.com (home)",
        "(home)victim@gmail.com",
        "\"victim\"@gmail.com",
        "victim @ gmail.com",
        "victim@ｇｍａｉｌ.com",
        "victim@gmail。com",
        "victim@gm\u{AD}ail.com",
        "victim@gmail.com,",
    ];
    let nginx = limited_by(EMAIL, "quota=3/1h");
    let statuses = in_parallel(100, |n| {
        nginx.status(json_email("/", spellings[n % 20]).from_address(&format!("127.0.1.{}", n + 1)))
    });
    assert_eq!(statuses.iter().filter(|&&status| status == 429).count(), 97);
    assert_eq!(nginx.upstream().count(), 3);
    assert_eq!(nginx.status(json_email("/", "other@gmail.com")), 200);
}

#[test]
fn no_frameworks_quirk_hides_a_mailbox() {
    let nginx = limited_by(EMAIL, "quota=1/1h");
    // V is the victim, and D a decoy. Each request gets its own.
    type Quirk = fn(&dyn Fn(&str) -> String) -> Request;
    let quirks: &[Quirk] = &[
        |fill| form("/", fill("email=V&email=D")),
        |fill| form("/", fill("email=D&email=V")),
        |fill| form(&fill("/?email=V"), fill("email=D")),
        |fill| form(&fill("/?email=D"), fill("email=V")),
        |fill| multipart(&fill("/?email=V"), &[("email", &fill("D"))]),
        |fill| multipart("/", &[("email", &fill("D")), ("email[]", &fill("V"))]),
        |fill| Request::get(&fill("/?email=V")),
        |fill| form("/", fill("+email=V")),
        |fill| form("/", fill("email%00x=V")),
        |fill| form("/", fill("[email]=V")),
        |fill| form("/", fill("email%5B%5D=V")),
        |fill| form("/", fill("%45mail=D,V")),
        |fill| json("/", fill(r#"{"email":"D","email":"V"}"#)),
        |fill| json("/", fill(r#"{"email":"V","email":null}"#)),
        |fill| json("/", fill(r#"{"eMAIL":"V"}"#)),
        |fill| json("/", fill(r#"{"\u0065mail":["D","V"]}"#)),
        |fill| json("/", fill("\u{FEFF}{\r\n\t\"email\": \"V\"\r\n}\r\n")),
        |fill| form("/", fill(r#"{"email":"V"}"#)),
        |fill| form("/", fill(r#"{"email":"D","x":"&email=V&"}"#)),
        |fill| Request::post("/", fill(r#"{"email":"V"}"#)),
        |fill| Request::post("/", fill(r#"{"email":"V"}"#)).header("Content-Type", "image/png"),
    ];
    for (n, quirk) in quirks.iter().enumerate() {
        let fill = |text: &str| {
            text.replace('V', &format!("v{n}@example.com"))
                .replace("%5D", "%5d")
                .replace('D', &format!("d{n}@example.com"))
        };
        let statuses = [
            nginx.status(quirk(&fill)),
            nginx.status(json_email("/", &fill("V"))),
        ];
        assert_eq!(
            statuses,
            [200, 429],
            "{}",
            String::from_utf8_lossy(&quirk(&fill).to_bytes())
        );
    }
}

#[test]
fn php_reads_a_dot_in_a_name_as_an_underscore() {
    let nginx = limited_by("form=user_email", "quota=1/1h");
    assert_eq!(
        ["user.email=a", "user_email=a"].map(|body| nginx.status(form("/", body))),
        [200, 429]
    );
}

#[test]
fn several_recipients_are_charged_once_each_or_not_at_all() {
    let nginx = limited_by(EMAIL, "quota=2/1h");
    let send = |list| nginx.status(json_email("/", list));
    assert_eq!(
        ["a@x, A@x, a+1@x", "a@x", "b@x, a@x", "b@x", "b@x", "b@x"].map(send),
        [200, 200, 429, 200, 200, 429]
    );
}

#[test]
fn a_phone_number_is_one_destination_as_text_or_as_a_json_number() {
    let nginx = limited_by("json=/sms/to as=phone", "quota=2/1h");
    let send = |to| nginx.status(json("/", format!(r#"{{"sms":{{"to":{to}}}}}"#)));
    assert_eq!(
        [
            r#""+1 (555) 010-0199""#,
            r#""0015550100199""#,
            "15550100199",
            "15550100198"
        ]
        .map(send),
        [200, 200, 429, 200]
    );
}

#[test]
fn only_as_lower_joins_two_cases_of_a_name() {
    for (sources, second) in [("form=user as=lower", 429), ("form=user", 200)] {
        let nginx = limited_by(sources, "quota=1/1h");
        assert_eq!(
            ["user=%C3%89mile", "user=+%C3%A9MILE"].map(|body| nginx.status(form("/", body))),
            [200, second]
        );
    }
}

#[test]
fn a_spelling_applies_to_a_query_argument_too() {
    let nginx = limited_by("arg=to as=email", "quota=1/1h");
    assert_eq!(nginx.status("/?to=Sam+%3Csam%2Bnews%40example.com%3E"), 200);
    assert_eq!(
        nginx
            .send("/?to=sam@example.com")
            .header("X-RateLimit-Scope"),
        Some("destination")
    );
}

#[test]
fn a_request_with_no_destination_is_skipped_or_falls_to_the_next_source() {
    let without = [
        json("/", ""),
        json("/", "{}"),
        json("/", r#"{"email":null}"#),
        form("/", "email="),
        Request::get("/"),
    ];
    let nginx = limited_by(EMAIL, "quota=1/1h");
    assert_eq!(
        without.each_ref().map(|request| nginx.status(request)),
        [200; 5]
    );
    let nginx = limited_by("json=/email form=email ip", "quota=4/1h");
    assert_eq!(
        without.each_ref().map(|request| nginx.status(request)),
        [200, 200, 200, 200, 429]
    );
    assert_eq!(nginx.status(json_email("/", "a@x")), 200);
}

#[test]
fn a_mailbox_is_shown_only_as_its_hash() {
    let mut nginx = limited_by(EMAIL, "quota=1/1h");
    let [passed, refused] =
        ["victim@example.com", "Victim@example.com"].map(|to| nginx.send(json_email("/", to)));
    let label = passed.header("X-Label").unwrap();
    assert!(
        label.starts_with("hash:") && refused.header("X-Label") == Some(label),
        "{refused:?}"
    );
    nginx.stop();
    let shown = format!(
        "{:?} {} {}",
        refused.headers,
        refused.text(),
        nginx.error_log()
    );
    assert!(
        nginx.error_log().contains(label) && !shown.to_lowercase().contains("victim"),
        "{shown}"
    );
}

#[test]
fn answers_are_the_same_for_a_known_and_an_unknown_mailbox_and_show_no_count() {
    let nginx = Nginx::start(
        "limit_id_key $to json=/email as=email;
         limit_id_zone $to zone=inbox:64k quota=3/1h;
         server { %listen%; limit_id zone=inbox; limit_id_headers always legacy; location / { proxy_pass http://%upstream%; } }",
    );
    nginx.upstream().reply_with(|request| {
        Reply::ok().body(if request.body.ends_with(b"known@x\"}") {
            "1"
        } else {
            "0"
        })
    });
    let seen = |response: &Response| {
        let is_clock =
            |name: &str| ["Date", "Retry-After", "RateLimit", "Content-Length"].contains(&name);
        let headers = response
            .headers
            .0
            .iter()
            .map(|(name, value)| (name.clone(), (!is_clock(name)).then(|| value.clone())));
        (response.status, headers.collect::<Vec<_>>())
    };
    let [known, unknown] =
        ["known@x", "other@x"].map(|to| [(); 4].map(|()| nginx.send(json_email("/", to))));
    assert_eq!(known.each_ref().map(seen), unknown.each_ref().map(seen));

    assert_eq!(
        known.each_ref().map(|response| response.status),
        [200, 200, 200, 429]
    );
    assert_eq!(known[3].header("X-RateLimit-Scope"), Some("destination"));
    for passed in &known[..3] {
        assert!(
            !format!("{:?}", passed.headers).contains("RateLimit"),
            "{passed:?}"
        );
    }
}

#[test]
fn a_body_key_that_only_a_map_reads_is_never_skipped_in_silence() {
    let nginx = Nginx::start(
        "limit_id_key $to json=/email as=email;
         map $request_method $posted_to { POST $to; }
         limit_id_zone $posted_to zone=inbox:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=inbox; proxy_pass http://%upstream%; } }",
    );
    assert_eq!(nginx.statuses("/", 2), [200, 200]);
    assert_eq!(nginx.statuses(json_email("/", "a@x"), 2), [200, 429]);
}

#[test]
fn a_map_hides_no_missing_or_unreadable_key() {
    let nginx = Nginx::start(
        "limit_id_key $to arg=to as=email required;
         map $request_method $sent_to { GET $to; }
         limit_id_zone $sent_to zone=inbox:64k quota=1/1h;
         server { %listen%; location / { limit_id zone=inbox; proxy_pass http://%upstream%; } }",
    );
    let paths = ["/", "/?to=%FF", "/?to=a@x,b@x", "/?to=a@x", "/?to=b@x"];
    assert_eq!(
        paths.map(|path| nginx.status(path)),
        [400, 400, 200, 429, 429]
    );
}

#[test]
fn a_key_that_was_read_earlier_hides_no_value_and_no_failure() {
    let sites = [
        ("", "set $copy $sent_to; limit_id zone=inbox;"),
        ("", "if ($sent_to = x) { return 403; } limit_id zone=inbox;"),
        ("", "limit_id zone=trial dry_run; limit_id zone=inbox;"),
        ("volatile;", "set $copy $sent_to; limit_id zone=inbox;"),
    ];
    for (volatile, lines) in sites {
        let nginx = Nginx::start(format!(
            "limit_id_key $to arg=to as=email required;
             map $request_method $sent_to {{ {volatile} GET $to; }}
             limit_id_zone $sent_to zone=trial:64k quota=1/1h;
             limit_id_zone $sent_to zone=inbox:64k quota=1/1h after_auth;
             server {{ %listen%; location / {{ {lines} proxy_pass http://%upstream%; }} }}"
        ));
        let paths = ["/?to=%FF", "/?to=a@x,b@x", "/?to=a@x", "/?to=b@x", "/"];
        assert_eq!(
            paths.map(|path| nginx.status(path)),
            [400, 200, 429, 429, 400],
            "{lines}"
        );
    }
}

#[test]
fn a_cors_preflight_needs_no_required_key() {
    let nginx = Nginx::start(
        "limit_id_key $to json=/email as=email required;
         limit_id_key $caller authorization required;
         limit_id_zone $to zone=inbox:64k quota=1/1h;
         limit_id_zone $caller zone=daily:64k quota=1/1h;
         server {
             %listen%;
             location /app { limit_id zone=daily; limit_id zone=inbox; proxy_pass http://%upstream%; }
             location /here { limit_id zone=daily; if ($request_method = OPTIONS) { return 204; } }
         }",
    );
    let asking =
        |method, path| Request::new(method, path).header("Access-Control-Request-Method", "POST");
    assert_eq!(
        ["/app", "/here"].map(|path| nginx.status(asking("OPTIONS", path))),
        [200, 204]
    );
    let others = [
        asking("GET", "/app"),
        asking("OPTIONS", "/app").body("{}"),
        Request::new("OPTIONS", "/app"),
    ];
    assert_eq!(others.map(|request| nginx.status(request)), [400; 3]);
}

#[test]
fn a_body_key_that_set_reads_is_logged() {
    let nginx = Nginx::start(
        "limit_id_key $to json=/email as=email;
         limit_id_zone $copy zone=inbox:64k quota=1/1h;
         server { %listen%; location / { set $copy $to; limit_id zone=inbox; proxy_pass http://%upstream%; } }",
    );
    nginx.send(json_email("/", "a@x"));
    nginx.wait_for_log("\"$to\" was read before the body");
}

#[test]
fn a_field_is_read_from_the_query_as_it_was_sent_and_as_it_was_rewritten() {
    let nginx = Nginx::start(
        "limit_id_key $to form=email as=email;
         limit_id_zone $to zone=inbox:64k quota=1/1h;
         server {
             %listen%;
             rewrite ^/invite/(.*) /?email=$1? last;
             location / { limit_id zone=inbox; proxy_pass http://%upstream%; }
         }",
    );
    assert_eq!(
        ["/invite/a@x?email=b@x", "/?email=a@x", "/?email=b@x"].map(|path| nginx.status(path)),
        [200, 429, 429]
    );
}
