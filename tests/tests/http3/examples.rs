//! The demo and the signup example refuse over HTTP/1.1, HTTP/2 and HTTP/3 alike.

use limit_id_tests::body::{form, json_email};
use limit_id_tests::{Example, Request, Response};

/// Runs `visit` once for each version of HTTP, on an nginx of its own.
fn over_every_version(name: &str, visit: impl Fn(&dyn Fn(Request) -> Response)) {
    for version in ["HTTP/1.1", "HTTP/2", "HTTP/3"] {
        println!("over {version}");
        let Example { nginx, .. } = &Example::start_with_http3(name);
        match version {
            "HTTP/1.1" => visit(&|request| nginx.send(request)),
            "HTTP/2" => {
                let client = nginx.connect_http2();
                visit(&|request| client.send(request));
            }
            _ => {
                let client = nginx.connect_http3();
                visit(&|request| client.send(request));
            }
        }
    }
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn the_demo_refuses_a_burst_and_a_spent_day_and_replays_an_order() {
    over_every_version("demo.conf", |send| {
        let get = |path| send(Request::get(path).header("X-API-Key", "alice"));
        assert_eq!([(); 3].map(|()| get("/burst").status), [200; 3]);
        let refusal = get("/burst");
        assert_eq!((refusal.status, refusal.refused_by()), (429, Some("burst")));

        assert_eq!([(); 3].map(|()| get("/daily").status), [200; 3]);
        // Up to three more pass if midnight falls among these.
        let refusal = (0..4)
            .map(|_| get("/daily"))
            .find(|response| response.status != 200)
            .unwrap();
        assert_eq!((refusal.status, refusal.refused_by()), (429, Some("daily")));

        let order = |body| {
            send(
                form("/orders", body)
                    .header("X-API-Key", "alice")
                    .header("Idempotency-Key", "5f1c"),
            )
        };
        let [first, second, changed] = ["title=a book", "title=a book", "title=a lamp"].map(order);
        assert_eq!(
            [first.status, second.status, changed.status],
            [201, 201, 422]
        );
        assert_eq!(
            (second.header("Idempotent-Replayed"), second.text()),
            (Some("true"), first.text())
        );
    });
}

#[test]
#[ignore = "needs an nginx with HTTP/3"]
fn signup_refuses_the_fourth_mail_to_one_inbox() {
    over_every_version("signup.conf", |send| {
        assert_eq!(
            [(); 3].map(|()| send(form("/signup", "email=sam@gmail.com")).status),
            [200; 3]
        );
        let refusal = send(json_email("/signup", "S.am+news@GoogleMail.com"));
        assert_eq!((refusal.status, refusal.refused_by()), (429, Some("inbox")));
        assert_eq!(send(form("/signup", "email=kim@gmail.com")).status, 200);
    });
}
