//! `limit_req` and `limit_conn`, rewritten as the lines of ours that refuse the same requests.

use super::syntax::Directive;

const KINDS: [&str; 2] = ["limit_req", "limit_conn"];

/// The lines of one kind that a block has or inherits, and whether they are a dry run.
type Standing = (Vec<Directive>, bool);

/// Whether it was rewritten. Beside limits of ours that follow other rules, stock's lines stay as
/// they are.
pub fn rewrite(http: &mut Directive) -> bool {
    let has_rules = http
        .inner
        .iter()
        .any(|it| it.words() == ["limit_id_stock_rules", "on"]);
    if !http.has(&|it| KINDS.contains(&it.name()))
        || !has_rules && http.has(&|it| it.name() == "limit_id")
    {
        return false;
    }
    rewrite_block(http, Default::default());
    let words = ["limit_id_stock_rules", "on"].map(str::to_owned).into();
    http.inner.extend((!has_rules).then(|| Directive {
        words,
        place: http.place.clone(),
        inner: Vec::new(),
    }));
    true
}

fn rewrite_block(block: &mut Directive, mut standings: [Standing; 2]) {
    for (kind, (lines, is_dry_run)) in KINDS.into_iter().zip(&mut standings) {
        let own: Vec<_> = block.inner.extract_if(.., |it| it.name() == kind).collect();
        let flag = block
            .inner
            .iter()
            .find(|it| it.name() == format!("{kind}_dry_run"))
            .map(|it| it.words()[1..] == ["on"]);
        if own.is_empty() && flag.is_none() {
            continue;
        }
        *is_dry_run = flag.unwrap_or(*is_dry_run);
        if !own.is_empty() {
            *lines = own;
        }
        for line in lines.iter() {
            let mut words = match line.words()[..] {
                ["limit_conn", zone, count] => {
                    vec![
                        String::new(),
                        format!("zone={zone}"),
                        format!("concurrent={count}"),
                    ]
                }
                _ => line.words.clone(),
            };
            words[0] = "limit_id".to_owned();
            words.extend(is_dry_run.then(|| "dry_run".to_owned()));
            block.inner.push(Directive {
                words,
                ..line.clone()
            });
        }
    }
    for inner in &mut block.inner {
        match inner.name() {
            "server" | "location" => rewrite_block(inner, standings.clone()),
            name @ ("limit_req_zone" | "limit_conn_zone") => {
                inner
                    .words
                    .extend((name == "limit_conn_zone").then(|| "concurrent=1".to_owned()));
                inner.words[0] = "limit_id_zone".to_owned();
            }
            _ => {}
        }
    }
}
