//! Which lines apply in which block.

use crate::config::Config;

fn site(blocks: &str) -> Config {
    Config::new(&format!(
        "limit_id_zone all zone=b:1m rate=1r/s;
         limit_id_zone all zone=a:1m rate=1r/s;
         limit_id_zone all zone=c:1m quota=5/day;
         limit_id zone=b burst=1;
         server {{
             limit_id zone=c;
             {blocks}
         }}"
    ))
}

#[test]
fn limits_add_up_from_the_outside_in() {
    let config = site("/ {\n limit_id zone=a;\n }");
    assert_eq!(config.zones("server"), ["b", "c"]);
    assert_eq!(config.zones("/"), ["a", "b", "c"]);
}

#[test]
fn an_inner_line_replaces_the_outer_one_for_its_zone() {
    let config = site("/ {\n limit_id zone=b burst=9;\n }");
    let at_once = |block| {
        config
            .block(block)
            .limits()
            .next()
            .unwrap()
            .rule
            .map(|it| it.capacity() / it.unit())
    };
    assert_eq!((at_once("server"), at_once("/")), (Some(2), Some(10)));
    assert_eq!(config.zones("/"), ["b", "c"]);
}

#[test]
fn off_drops_one_zone_or_all_that_is_inherited_also_further_in() {
    let config = site(
        "/one {\n limit_id zone=b off;\n /deep {\n }\n }\n /all {\n limit_id off;\n limit_id zone=a;\n }",
    );
    assert_eq!(config.zones("/one"), ["c"]);
    assert_eq!(config.zones("/deep"), ["c"]);
    assert_eq!(config.zones("/all"), ["a"]);
}

#[test]
fn return_meets_the_lines_of_its_own_location_also_inside_an_if() {
    let config = site("/ {\n limit_id zone=a;\n if {\n }\n /nested {\n }\n }");
    let zones = ["server", "/", "if", "/nested"].map(|name| {
        let block = config.block(name);
        let own = block
            .limits()
            .filter(|limit| block.applies_to_return(limit));
        own.map(|limit| &*limit.zone.name)
            .collect::<Vec<_>>()
            .join(" ")
    });
    assert_eq!(zones, ["", "a", "a", ""]);
}

#[test]
fn each_setting_is_inherited_by_itself() {
    let config =
        site("limit_id_status 503;\n limit_id_dry_run on;\n / {\n limit_id_dry_run off;\n }");
    let settings = |block| {
        (
            config.block(block).settings.status(),
            config.block(block).settings.is_dry_run(),
        )
    };
    assert_eq!(
        [settings("http"), settings("server"), settings("/")],
        [(429, false), (503, true), (503, false)]
    );
}
