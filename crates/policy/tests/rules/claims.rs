//! From a request to its claims.

use crate::request::Node;
use limit_id_policy::claim::{has_met, in_config_order, last_to_clear};
use limit_id_policy::identify::{Failure, label_of};

fn keyed(sources: &str, zone: &str, limit: &str) -> &'static Node {
    Node::new(&format!(
        "limit_id_key $who {sources};\n limit_id_zone $who zone=z:1m {zone};\n / {{\n limit_id zone=z {limit};\n }}"
    ))
}

fn labels(node: &'static Node, parts: &[(&'static str, &'static str)]) -> Vec<String> {
    let request = node.request(parts);
    let labels = request
        .decided()
        .into_iter()
        .map(|it| label_of(request, &it.tag.limit.zone, it.id).unwrap());
    labels
        .map(|label| String::from_utf8_lossy(label).into_owned())
        .collect()
}

#[test]
fn the_first_source_with_a_value_is_counted() {
    let node = keyed("$user authorization ip", "rate=1r/s", "");
    assert_eq!(
        labels(node, &[("$user", "alice"), ("Authorization", "Bearer t")]),
        ["user:alice"]
    );
    assert!(labels(node, &[("Authorization", "Bearer t")])[0].starts_with("hash:"));
    assert_eq!(labels(node, &[]), ["ip:203.0.113.7"]);
}

#[test]
fn a_name_of_any_length_is_shown_whole() {
    let node = keyed("$user", "rate=1r/s", "");
    for length in [1, 90, 91, 92, 500] {
        let name = &*"n".repeat(length).leak();
        assert_eq!(labels(node, &[("$user", name)]), [format!("user:{name}")]);
    }
}

#[test]
fn each_distinct_value_that_the_client_sent_is_counted() {
    let node = keyed("header=X-Key cookie=key arg=key", "rate=1r/s", "");
    assert_eq!(
        labels(
            node,
            &[("X-Key", "a"), ("Cookie", "key=a"), ("$args", "key=a")]
        )
        .len(),
        1
    );
    assert_eq!(
        labels(
            node,
            &[
                ("X-Key", "a"),
                ("Cookie", "key=b"),
                ("$args", "key=c&key=a")
            ]
        )
        .len(),
        3
    );
}

#[test]
fn a_credential_counts_as_its_address_until_it_is_confirmed() {
    let node = keyed("authorization ip confirm=1m", "rate=1r/s", "");
    assert_eq!(
        labels(node, &[("Authorization", "Bearer t")]),
        ["ip:203.0.113.7"]
    );
    assert!(
        labels(node, &[("Authorization", "Bearer t"), ("$confirmed", "1")])[0].starts_with("hash:")
    );
}

#[test]
fn a_key_without_a_value_is_not_counted_unless_it_is_required() {
    assert!(labels(keyed("header=X-Key", "rate=1r/s", ""), &[]).is_empty());
    let failure = keyed("header=X-Key required", "rate=1r/s", "")
        .request(&[])
        .claims()
        .err()
        .unwrap();
    assert_eq!(
        failure.describe(),
        (400, "The request needs the X-Key header.".into())
    );
}

#[test]
fn a_key_from_the_body_waits_for_it_and_takes_spellings_for_one() {
    let node = keyed("json=/to as=email max_body=40", "quota=1/1h", "");
    let post = |body| node.request(&[("Content-Type", "application/json"), ("body", body)]);
    assert!(matches!(
        post("unread").claims(),
        Err(Failure::NeedsBody(_))
    ));
    assert!(!post(r#"{"to":"ann@example.com"}"#).decided()[0].is_refused());
    assert!(post(r#"{"to":"Ann+x@EXAMPLE.com"}"#).decided()[0].is_refused());
    assert_eq!(
        post(" ".repeat(41).leak())
            .claims()
            .err()
            .unwrap()
            .describe()
            .0,
        413
    );
}

#[test]
fn a_plan_gives_the_rule_and_the_cost_or_turns_the_limit_off() {
    let node = keyed("ip", "quota=$plan", "cost=$cost");
    let claim = node
        .request(&[("$plan", "10/day"), ("$cost", "4")])
        .decided()[0];
    assert_eq!(claim.remaining(), 6);
    assert!(node.request(&[("$plan", "off")]).decided().is_empty());
}

#[test]
fn a_malformed_plan_fails_and_is_logged() {
    let request = keyed("ip", "quota=$plan", "").request(&[("$plan", "lots")]);
    assert!(matches!(request.claims(), Err(Failure::Misconfigured)));
    assert!(request.faults.borrow()[0].starts_with("invalid value \"lots\" for quota=$plan"));
}

#[test]
fn a_refused_dry_run_does_not_stand_for_the_enforced_limit() {
    let node = keyed("ip", "quota=1/1h", "dry_run");
    let (charged, refused) = (node.request(&[]).decided(), node.request(&[]).decided());
    let limit = charged[0].tag.limit;
    assert!(has_met(&charged, limit, false) && has_met(&refused, limit, true));
    assert!(!has_met(&refused, limit, false));
}

#[test]
fn a_refusal_names_the_limit_that_clears_last_and_lists_all_by_their_lines() {
    let node = Node::new(
        "limit_id_zone all zone=a:1m quota=1/1m;
         limit_id_zone all zone=b:1m quota=1/1h;
         limit_id_zone all zone=c:1m quota=1/1h;
         / {
             limit_id zone=c;
             limit_id zone=a;
             limit_id zone=b;
         }",
    );
    assert_eq!(last_to_clear(&node.request(&[]).decided(), false), None);
    let claims = node.request(&[]).decided();
    assert_eq!(
        claims[last_to_clear(&claims, false).unwrap()]
            .tag
            .limit
            .zone
            .name,
        "c"
    );
    assert_eq!(
        in_config_order(&claims)
            .map(|it| &*it.tag.limit.zone.name)
            .collect::<String>(),
        "cab"
    );
}
