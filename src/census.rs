//! Tells when a zone of the same name is in use in its store under another `limit_id_secret`. Such
//! nodes count apart, which two fleets may want, and one fleet never does.

use crate::idempotency::Idempotency;
use crate::identity::Identity;
use crate::limits::Limits;
use crate::nginx::{self, Conf, Cycle, Feature, Level, ProcessEvent, Shared};
use crate::store::Store;
use crate::{keyval, memory, task};
use limit_id_limiter::lock::{self, Word};
use limit_id_policy::{
    config::{Host, Result},
    report::{Report, StoredZoneReport},
};
use limit_id_store::{CallError, TICK, census, from_redis_value};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

pub struct Census;

/// The zones that this node has in one store.
pub struct Listing {
    store: Rc<Store>,
    fleet: u64,
    zones: Vec<String>,
    /// When a worker is next to ask, and then for each zone 1 if another secret has it too.
    words: Shared<[Word]>,
}

impl Feature for Census {
    type Main = Vec<Rc<Listing>>;
    type Location = ();
    type Ctx<'r> = ();

    fn link(conf: &mut Conf<'_>, listings: &mut Self::Main) -> Result<()> {
        let limits = conf.main_conf::<Limits>().zones.iter();
        let limits = limits.filter_map(|it| Some((&it.stored.as_ref()?.store, &*it.config.name)));
        let mut by_store = BTreeMap::new();
        for (store, zone) in limits.chain(conf.main_conf::<Idempotency>().stored_zones()) {
            let entry = by_store.entry(&store.name);
            let (_, zones) = entry.or_insert((store, BTreeSet::new()));
            zones.insert(zone.to_owned());
        }
        for (store, zones) in by_store.into_values() {
            let keying = conf.main_conf::<Identity>().keying()?;
            // A reload that changes the zones must not take one's word for another's.
            let mut digest = DefaultHasher::new();
            zones.hash(&mut digest);
            let content = format!("census-{:x}", digest.finish());
            let name = memory::name_for(&store.name, &content, &keying);
            let size = conf.min_zone_size() + 2 * zones.len() * size_of::<Word>();
            listings.push(Rc::new(Listing {
                store: Rc::clone(store),
                fleet: keyval::fleet_id(&keying),
                zones: zones.into_iter().collect(),
                words: conf.share_words(&name, size)?,
            }));
        }
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        if event == ProcessEvent::WorkerStart && !cycle.main_conf::<Self>().is_empty() {
            nginx::every(TICK, ask_stores);
        }
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        for listing in cycle.main_conf::<Self>() {
            let zones = listing.zones.iter().zip(listing.flags(cycle));
            report
                .stored_zones
                .extend(zones.map(|(name, flag)| StoredZoneReport {
                    name: name.clone(),
                    store: listing.store.name.clone(),
                    has_other_secret: flag.load(Relaxed) == 1,
                }));
        }
    }
}

fn ask_stores(cycle: Cycle<'_>) {
    for listing in cycle.main_conf::<Census>() {
        let due = listing.words.get(cycle).and_then(|words| words.first());
        let take_turn = |due| lock::take_turn(due, nginx::clock().steady, census::INTERVAL);
        if !listing.store.is_down() && due.is_some_and(take_turn) {
            let listing = Rc::clone(listing);
            task::spawn(async move {
                // The store's own line and metric tell of a failure.
                if let Ok(others) = listing.zones_of_others().await {
                    nginx::with_cycle(|cycle| listing.note(cycle, &others));
                }
            });
        }
    }
}

impl Listing {
    fn flags<'c>(&'c self, cycle: Cycle<'c>) -> impl Iterator<Item = &'c Word> {
        let words = self.words.get(cycle).copied().unwrap_or_default();
        words.iter().skip(1)
    }

    async fn zones_of_others(&self) -> Result<BTreeSet<String>, CallError> {
        let run = |call| task::reply(|done| self.store.run(call, done));
        let token: String = from_redis_value(run(census::ask_token(self.fleet)?).await?)?;
        census::read_others(run(census::announce(&token, &self.zones)).await?, &token)
    }

    fn note(&self, cycle: Cycle<'_>, others: &BTreeSet<String>) {
        for (zone, flag) in self.zones.iter().zip(self.flags(cycle)) {
            let is_shared = others.contains(zone);
            if flag.swap(is_shared.into(), Relaxed) == 0 && is_shared {
                let store = &self.store.name;
                cycle.log(
                    Level::Error,
                    format_args!(
                        "limit_id: zone \"{zone}\" is also in use in store \"{store}\" under another \
                         \"limit_id_secret\", so those nodes count apart from this one; \
                         give them the same secret, or their zone another name"
                    ),
                );
            }
        }
    }
}
