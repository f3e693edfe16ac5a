//! Watches every area of shared memory that can fill up. None can be left out: new memory is of no
//! use until it is either watched or said to be one that cannot fill.

use crate::nginx::{self, Conf, Cycle, Feature, Layout, ProcessEvent, Shared, Unwatched};
use limit_id_limiter::{clock::SECOND, lock::Word};
use limit_id_policy::{
    config::{Host, Result},
    report::{Area, AreaReport, Report, Room},
};
use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;

/// An area can lose entries while it seems to have room. That is trouble for so long.
const LATELY: u64 = 3 * SECOND;

pub struct Health;

#[derive(Default)]
pub struct Main {
    /// Whether some location has the API.
    pub is_served: bool,
    areas: RefCell<Vec<Watched>>,
    /// For each area, its count of losses, and when that last grew or else 0.
    losses: Option<Shared<[Word]>>,
}

struct Watched {
    identity: (String, usize),
    owner: String,
    area: Area,
    room: Box<Gauge>,
}

type Gauge = dyn Fn(Cycle<'_>) -> Option<Room>;

impl<L: Layout + ?Sized> Unwatched<L> {
    pub fn watch(
        self,
        conf: &Conf<'_>,
        (owner, area): (&str, Area),
        room: impl Fn(&L::Over<'_>) -> Room + 'static,
    ) -> Shared<L> {
        let identity = self.identity.clone();
        let shared = self.cannot_fill();
        let watched = shared.clone();
        conf.main_conf::<Health>().areas.borrow_mut().push(Watched {
            identity,
            owner: owner.to_owned(),
            area,
            room: Box::new(move |cycle| watched.get(cycle).map(&room)),
        });
        shared
    }
}

impl Feature for Health {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = ();

    fn postconfigure(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        let areas = main.areas.get_mut();
        if main.is_served && !areas.is_empty() {
            // A reload that changes the areas must not take one's words for another's.
            let mut digest = DefaultHasher::new();
            for it in areas.iter() {
                it.identity.hash(&mut digest);
            }
            let name = format!("limit_id:health:{:x}", digest.finish());
            let size = conf.min_zone_size() + 4 * areas.len() * size_of::<Word>();
            main.losses = Some(conf.share_words(&name, size)?);
        }
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let main = cycle.main_conf::<Self>();
        match event {
            // A reload may be the cure, so the losses that new memory has inherited do not count.
            ProcessEvent::MasterStart => {
                main.each(cycle, |_, room, [seen, _]| seen.store(room.lost, Relaxed));
            }
            ProcessEvent::Upkeep => main.each(cycle, |_, room, words| _ = is_losing(room, words)),
            _ => {}
        }
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        report.now = nginx::clock().wall;
        cycle.main_conf::<Self>().each(cycle, |it, room, words| {
            report.areas.push(AreaReport {
                owner: it.owner.clone(),
                area: it.area,
                room,
                is_losing: is_losing(room, words),
            });
        });
    }
}

impl Main {
    fn each(&self, cycle: Cycle<'_>, mut visit: impl FnMut(&Watched, Room, &[Word; 2])) {
        let Some(losses) = self.losses.as_ref().and_then(|it| it.get(cycle)) else {
            return;
        };
        for (watched, words) in self.areas.borrow().iter().zip(losses.as_chunks().0) {
            if let Some(room) = (watched.room)(cycle) {
                visit(watched, room, words);
            }
        }
    }
}

/// From a loss until the area has room again.
fn is_losing(room: Room, [seen, lost_at]: &[Word; 2]) -> bool {
    let now = nginx::clock().steady;
    if room.lost > seen.load(Relaxed) {
        lost_at.store(now, Relaxed);
        seen.fetch_max(room.lost, Relaxed);
    }
    let time = lost_at.load(Relaxed);
    let goes_on = now < time + LATELY || room.is_nearly_full() || room.may_be_full;
    if !goes_on {
        _ = lost_at.compare_exchange(time, 0, Relaxed, Relaxed);
    }
    time != 0 && goes_on
}
