//! The examples in `nginx-conf/` that choose an axis do what their comments say.

use limit_id_tests::body::{form, json_email};
use limit_id_tests::{Example, Reply, Request};

fn from_nth_address(request: Request, n: usize) -> Request {
    request.from_address(&format!("127.0.{}.{}", 1 + n / 200, 1 + n % 200))
}

#[test]
fn signup_protects_an_inbox_from_many_callers() {
    let signup = Example::start_with_stand_in("signup.conf");
    let crowd = |n| from_nth_address(form("/signup", "email=sam@gmail.com"), n);
    assert_eq!(signup.run_into_limit(crowd), (3, "inbox".into()));
    assert_eq!(
        signup
            .nginx
            .send(json_email("/signup", "S.am+news@GoogleMail.com"))
            .refused_by(),
        Some("inbox")
    );
    assert_eq!(signup.nginx.status(form("/signup", "name=Sam")), 400);
}

#[test]
fn signup_limits_one_callers_mail_and_its_unreadable_bodies() {
    let signup = Example::start("signup.conf");
    assert_eq!(
        signup.run_into_limit(|n| json_email("/signup", &format!("{n}@example.com"))),
        (10, "sender".into())
    );
    assert_eq!(
        signup.run_into_limit(|_| from_nth_address(form("/signup", "{"), 0)),
        (21, "attempts".into())
    );
}

#[test]
fn signup_shows_its_form_for_free() {
    let signup = Example::start("signup.conf");
    signup.nginx.upstream().reply_with(|request| {
        Reply::status(if request.path == "/signup?a=1" {
            200
        } else {
            404
        })
    });
    assert_eq!(signup.nginx.statuses("/signup?a=1", 30), [200; 30]);
}

#[test]
fn signup_limits_all_mail_that_is_sent() {
    let signup = Example::start_edited("signup.conf", &[("5000/day", "20/1h")]);
    signup
        .nginx
        .upstream()
        .reply_with(|request| Reply::status(if request.path == "/signup" { 200 } else { 422 }));
    let crowd = |path, n| from_nth_address(json_email(path, &format!("{n}@example.com")), n);
    assert_eq!(signup.nginx.status(crowd("/signup?invalid", 0)), 422);
    assert_eq!(
        signup.run_into_limit(|n| crowd("/signup", n)),
        (20, "mail".into())
    );
}

#[test]
fn login_stops_a_guesser_and_lets_the_owner_in() {
    let login = Example::start_with_stand_in("login.conf");
    let correct = form("/login?correct=1", "username=alice");
    assert_eq!(login.nginx.statuses(&correct, 10), [200; 10]);
    let guess = |n| form("/login", ["username=alice", "username=+ALICE"][n % 2]);
    assert_eq!(login.run_into_limit(guess), (5, "guesses".into()));
    assert_eq!(
        login
            .nginx
            .status(form("/login", "username=decoy&username=alice")),
        429
    );
    assert_eq!(login.nginx.status(correct.from_address("127.0.0.2")), 200);
}

#[test]
fn another_spelling_of_the_path_is_no_way_round() {
    for (name, path, text) in [
        ("login", "/Login/", "username=sam"),
        ("site", "/login.json", "username=sam"),
        ("signup", "/signup.json", "email=sam@example.com"),
        ("anonymous", "/SEARCH", ""),
    ] {
        let example = Example::start_with_stand_in(&format!("{name}.conf"));
        example.nginx.upstream().reply_with(|_| Reply::status(401));
        assert_eq!(
            example.nginx.statuses(form(path, text), 11)[10],
            429,
            "{name}"
        );
    }
}

#[test]
fn login_stops_guesses_spread_over_accounts_or_addresses() {
    let login = Example::start_with_stand_in("login.conf");
    assert_eq!(
        login.run_into_limit(|n| form("/login", format!("username={n}"))),
        (10, "accounts".into())
    );
    assert_eq!(
        login.run_into_limit(|n| from_nth_address(form("/login", "username=bob"), n)),
        (50, "account".into())
    );
}

#[test]
fn plans_gives_each_token_in_its_comment_its_own_limits() {
    let (plans, text) = (
        Example::start_with_stand_in("plans.conf"),
        Example::file("plans.conf"),
    );
    let token = |name| {
        text.lines()
            .find_map(|line| line.strip_prefix(&format!("#   {name}=")))
            .unwrap_or(name)
    };
    for (name, daily, at_once) in [("free", 1000, 6), ("pro", 100_000, 51), ("forged", 20, 6)] {
        let request = Request::get("/").bearer(token(name));
        assert_eq!(
            plans.run_into_limit(|_| request.clone()),
            (at_once, "burst".into()),
            "{name}"
        );
        assert_eq!(
            plans
                .nginx
                .send(request)
                .policy("RateLimit-Policy", "daily")
                .integer("q"),
            Some(daily),
            "{name}"
        );
        let own = plans
            .nginx
            .send(Request::get("/me").bearer(token(name)))
            .json();
        assert_eq!(own["zones"]["daily"]["limit"], daily, "{name}");
        assert_eq!(own["zones"]["burst"]["limit"], at_once, "{name}");
    }
}

fn in_session(path: &str, session: &str) -> Request {
    Request::get(path).header("Cookie", &format!("theme=dark; session={session}"))
}

#[test]
fn anonymous_callers_share_a_small_budget_that_a_signed_in_one_leaves() {
    let site = Example::start_with_stand_in("anonymous.conf");
    assert_eq!(site.nginx.status(in_session("/account", "invented-0")), 401);
    assert_eq!(
        site.run_into_limit(|n| in_session("/search", &format!("invented-{}", n / 2))),
        (10, "searches".into())
    );
    assert_eq!(
        ["/search", "/account"].map(|path| site.nginx.status(in_session(path, "alice"))),
        [429, 200]
    );
    assert_eq!(
        site.nginx
            .send(in_session("/search", "alice"))
            .remaining("searches"),
        999
    );
}

#[test]
fn anonymous_confirms_a_session_by_its_first_search() {
    let site = Example::start_with_stand_in("anonymous.conf");
    assert_eq!(
        [(); 2].map(|()| site
            .nginx
            .send(in_session("/search", "alice"))
            .remaining("searches")),
        [9, 999]
    );
}

#[test]
fn logins_without_an_account_do_not_lock_each_other_out() {
    let login = Example::start_with_stand_in("login.conf");
    assert_eq!(
        login.run_into_limit(|_| form("/login", "password=x")),
        (30, "spraying".into())
    );
}
