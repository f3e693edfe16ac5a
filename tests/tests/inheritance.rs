//! Which limits apply in a location.

use limit_id_tests::Nginx;

#[test]
fn limits_add_up_from_http_to_server_to_nested_locations() {
    let nginx = Nginx::start(
        "limit_id_zone $arg_a zone=a:64k quota=1/1h;
         limit_id_zone $arg_b zone=b:64k quota=1/1h;
         limit_id_zone $arg_c zone=c:64k quota=1/1h;
         limit_id_zone $arg_d zone=d:64k quota=1/1h;
         limit_id zone=a;
         server {
             %listen%;
             limit_id zone=b;
             location /outer {
                 limit_id zone=c;
                 empty_gif;
                 location /outer/inner { limit_id zone=d; empty_gif; }
             }
         }",
    );
    assert_eq!(nginx.status("/outer/inner?a=1&b=1&c=1&d=1"), 200);
    for zone in ["a", "b", "c", "d"] {
        let refusal = nginx.send(format!("/outer/inner?{zone}=1"));
        assert_eq!(refusal.refused_by(), Some(zone));
    }
    assert_eq!(nginx.status("/outer?d=1"), 200);
}

#[test]
fn an_inner_line_for_the_same_zone_replaces_the_outer_one() {
    let nginx = Nginx::start(
        "limit_id_zone $uri zone=z:64k rate=1r/h;
         server {
             %listen%;
             limit_id zone=z burst=1 nodelay;
             location /inherits { empty_gif; }
             location /looser { limit_id zone=z burst=2 nodelay; empty_gif; }
             location /stricter { limit_id zone=z; empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/inherits", 3), [200, 200, 429]);
    assert_eq!(nginx.statuses("/looser", 4), [200, 200, 200, 429]);
    assert_eq!(nginx.statuses("/stricter", 2), [200, 429]);
}

#[test]
fn off_drops_one_inherited_limit_or_all_of_them() {
    let nginx = Nginx::start(
        "limit_id_zone $uri zone=one:64k quota=1/1h;
         limit_id_zone $uri zone=two:64k quota=2/1h;
         limit_id_zone $uri zone=three:64k quota=3/1h;
         limit_id zone=one;
         server {
             %listen%;
             limit_id zone=two;
             location /without-one { limit_id zone=one off; empty_gif; }
             location /replaced { limit_id off; limit_id zone=three; empty_gif; }
             location /free {
                 limit_id off;
                 empty_gif;
                 location /free/nested { empty_gif; }
                 location /free/again { limit_id zone=two; empty_gif; }
             }
             location /sibling { empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/without-one", 3), [200, 200, 429]);
    assert_eq!(nginx.statuses("/replaced", 4), [200, 200, 200, 429]);
    assert_eq!(nginx.statuses("/free", 5), [200; 5]);
    assert_eq!(nginx.statuses("/free/nested", 5), [200; 5]);
    assert_eq!(nginx.statuses("/free/again", 3), [200, 200, 429]);
    assert_eq!(nginx.statuses("/sibling", 2), [200, 429]);
}

#[test]
fn limits_hold_inside_if_and_limit_except() {
    let nginx = Nginx::start(
        "limit_id_zone $uri zone=z:64k quota=1/1h;
         server {
             %listen%;
             location /if {
                 limit_id zone=z;
                 if ($arg_a) { add_header X-In-If yes; }
                 proxy_pass http://%upstream%;
             }
             location /except {
                 limit_id zone=z;
                 limit_except POST { allow all; }
                 proxy_pass http://%upstream%;
             }
         }",
    );
    assert_eq!(nginx.statuses("/if?a=1", 2), [200, 429]);
    assert_eq!(nginx.statuses("/except", 2), [200, 429]);
}

#[test]
fn a_zone_and_a_key_may_be_used_before_they_are_defined() {
    let nginx = Nginx::start(
        "server { %listen%; location / { limit_id zone=z burst=1 nodelay; empty_gif; } }
         limit_id_zone $caller zone=z:64k rate=1r/h;
         limit_id_key $caller arg=key;",
    );
    assert_eq!(nginx.status("/?key=a"), 200);
    assert_eq!(nginx.status("/?key=a&key=b"), 200);
    assert_eq!(nginx.status("/?key=decoy&key=a"), 429);
}

#[test]
fn the_status_is_inherited_and_may_be_overridden() {
    let nginx = Nginx::start(
        "limit_id_zone $uri zone=z:64k quota=1/1h;
         limit_id_status 503;
         server {
             %listen%;
             limit_id zone=z;
             location /inherits { empty_gif; }
             location /own { limit_id_status 403; empty_gif; }
         }",
    );
    assert_eq!(nginx.statuses("/inherits", 2), [200, 503]);
    assert_eq!(nginx.statuses("/own", 2), [200, 403]);
    assert_eq!(nginx.send("/own").json()["status"], 403);
}
