//! Random traffic through several limits at once, held against a naive model.

mod bounds;
#[path = "../fixture/mod.rs"]
mod fixture;
mod model;
mod plans;
mod refunds;
mod traffic;

use fixture::seeded;
use limit_id_limiter::claim::{Outcome, Wait};
use model::{Limit, Model};
use proptest::prelude::*;
use traffic::{Action, Gateway, Setup, Step, setups, steps};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_limiter_agrees_with_the_model(setups in setups(), steps in steps()) {
        let gateway = Gateway::new(&setups);
        let mut models: Vec<_> = setups.iter().map(|setup| Model::new(setup.limit)).collect();
        // A table goes by the latest time that any worker has shown it.
        let mut latest = vec![0; setups.len()];
        let mut open = Vec::new();
        for Step { clock, action, .. } in &steps {
            match *action {
                Action::Request(ref request) => {
                    let claims = gateway.request(request, *clock);
                    claims.iter().for_each(|claim| latest[claim.tag.zone] = clock.wall.max(latest[claim.tag.zone]));
                    let fits = |zone: usize, key, needs| models[zone].fits(key, needs, latest[zone]);
                    let fits: Vec<_> = claims.iter().map(|claim| fits(claim.tag.zone, claim.tag.key, claim.needs)).collect();
                    let all_fit = |dry_run| claims.iter().zip(&fits).all(|(claim, &fits)| fits || claim.dry_run != dry_run);
                    for (claim, &fits) in claims.iter().zip(&fits) {
                        let (model, key, now) = (&mut models[claim.tag.zone], claim.tag.key, latest[claim.tag.zone]);
                        if all_fit(false) && all_fit(claim.dry_run) {
                            prop_assert_eq!(claim.outcome, Outcome::Charged);
                            open.push((*claim, model.charge(key, claim.cost, now)));
                        } else {
                            prop_assert_eq!(claim.outcome, if fits { Outcome::Uncharged } else { Outcome::Exceeded });
                        }
                        prop_assert_eq!(claim.remaining(), model.remaining(key, now));
                    }
                }
                Action::Settle { which, cost } if !open.is_empty() => {
                    let (mut claim, receipt) = open.swap_remove(which.index(open.len()));
                    let (zone, key) = (claim.tag.zone, claim.tag.key);
                    if cost != claim.cost {
                        latest[zone] = clock.wall.max(latest[zone]);
                    }
                    if cost > claim.cost {
                        models[zone].charge(key, cost - claim.cost, latest[zone]);
                    } else {
                        models[zone].refund(key, claim.cost - cost, receipt, latest[zone]);
                    }
                    gateway.settle(&mut claim, cost, *clock);
                }
                Action::Settle { .. } => {}
            }
        }
    }

    #[test]
    fn a_refusal_changes_nothing(setups in setups(), steps in steps()) {
        let gateway = Gateway::new(&setups);
        for (clock, request) in steps.iter().filter_map(Step::request) {
            let before = gateway.contents(clock);
            let claims = gateway.request(request, clock);
            if claims.iter().any(|claim| claim.is_refused() && !claim.dry_run) {
                prop_assert_eq!(gateway.contents(clock), before);
            }
        }
    }

    #[test]
    fn the_longest_wait_is_enough_and_a_millisecond_less_is_not(mut setups in setups(), steps in steps()) {
        setups.retain(|setup| !matches!(setup.limit, Limit::Concurrency(_)));
        setups.iter_mut().for_each(|setup| setup.dry_run = false);
        let gateway = Gateway::new(&setups);
        let mut waited = 0;
        for (clock, request) in steps.iter().filter_map(Step::request) {
            let attempt = |waited| {
                let claims = gateway.request(request, clock.after(waited));
                claims.iter().filter(|claim| claim.is_refused()).map(|claim| claim.wait()).max()
            };
            match attempt(waited) {
                Some(Wait::Milliseconds(wait)) => {
                    waited += wait;
                    prop_assert_eq!(attempt(waited - 1), Some(Wait::Milliseconds(1)));
                    prop_assert_eq!(attempt(waited), None);
                }
                Some(Wait::Forever) => prop_assert_eq!(Gateway::new(&setups).request(request, clock).iter().map(|claim| claim.wait()).max(), Some(Wait::Forever)),
                None => {}
            }
        }
    }

    #[test]
    fn dry_runs_never_change_what_enforced_limits_decide_or_count(setups in setups(), steps in steps()) {
        let (enforced, dry_run): (Vec<Setup>, Vec<Setup>) = setups.iter().partition(|setup| !setup.dry_run);
        let (alone, beside) = (Gateway::new(&enforced), Gateway::new(&[enforced.clone(), dry_run].concat()));
        for (clock, request) in steps.iter().filter_map(Step::request) {
            let results = |gateway: &Gateway| -> Vec<_> {
                let claims = gateway.request(request, clock);
                claims.iter().filter(|claim| !claim.dry_run).map(|claim| (claim.outcome, claim.reading)).collect()
            };
            prop_assert_eq!(results(&alone), results(&beside));
            prop_assert_eq!(&alone.contents(clock)[..], &beside.contents(clock)[..enforced.len()]);
        }
    }
}
