//! `limit_id_zone`, `limit_id` and their settings.
//!
//! This feature owns the zones. `admission.rs` takes a request
//! through nginx's phases, [`driver`] gives the admission what it needs, and [`answer`] words a
//! refusal.

mod answer;
mod calls;
mod counters;
mod driver;
mod holds;
mod log_lines;
mod parking;
mod plans;
mod standing;
mod stats;
mod stored;
mod usage;
mod variables;
mod warnings;
mod zone;

pub use answer::{problem, read_body, replace_with_problem, send_refusal};
pub use calls::warn_of_unmetered_error_page;
pub use counters::{Counters, Quotas};
pub use parking::{Awaited, park, unpark};
pub use stored::{LookupCall, StoreCall};
pub use warnings::WarningCall;
pub use zone::Zone;

use crate::identity::{Identity, rejections};
use crate::keyval::Keyvals;
use crate::llm::Llm;
use crate::nginx::{
    Conf, Context, Cycle, Directive, Feature, Filtered, OutOfMemory, ProcessEvent, Request,
    ResponseEvent,
};
use crate::tokens::Tokens;
use crate::{nginx, state};
use limit_id_limiter::rule::Unit;
use limit_id_policy::{
    config::{Block, Directives, Host, Linked, Result, Surroundings, needs_prices},
    report::Report,
};
use std::cell::Cell;
use std::rc::Rc;

pub struct Limits;

#[derive(Default)]
pub struct Main {
    lines: Directives,
    linked: Linked,
    /// By their indexes.
    pub zones: Vec<Rc<Zone>>,
    /// By the limits' positions.
    latest_refusals: Vec<answer::LatestRefusal>,
}

#[derive(Default)]
pub struct Location {
    pub block: Block,
}

impl Feature for Limits {
    type Main = Main;
    type Location = Location;
    type Ctx<'r> = Cell<Option<&'r parking::Parking>>;

    const DIRECTIVES: &'static [Directive<Self>] = &[
        Directive::<Self>(c"limit_id_zone", Context::Http, |conf, main, _, words| {
            main.lines
                .read_zone(conf, words)?
                .iter()
                .try_for_each(|file| state::declare(conf, file))
        }),
        Directive::<Self>(c"limit_id", Context::Anywhere, |conf, main, it, words| {
            main.lines.read_limit(conf, &mut it.block, words)
        }),
        Directive::<Self>(
            c"limit_id_usage",
            Context::Location,
            |conf, main, it, words| main.lines.read_usage(conf, &mut it.block, words),
        ),
        Directive::<Self>(c"limit_id_status", Context::Anywhere, |_, _, it, words| {
            it.block.settings.read_status(words)
        }),
        Directive::<Self>(c"limit_id_dry_run", Context::Anywhere, |_, _, it, words| {
            it.block.settings.read_dry_run(words)
        }),
        Directive::<Self>(
            c"limit_id_stock_rules",
            Context::Anywhere,
            |_, _, it, words| it.block.settings.read_stock_rules(words),
        ),
        Directive::<Self>(
            c"limit_id_log_level",
            Context::Anywhere,
            |_, _, it, words| it.block.settings.read_log_level(words),
        ),
        Directive::<Self>(c"limit_id_headers", Context::Anywhere, |_, _, it, words| {
            it.block.settings.read_headers(words)
        }),
    ];

    fn preconfigure(conf: &mut Conf<'_>) -> Result<()> {
        variables::define(conf)
    }

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        let identity = conf.main_conf::<Identity>();
        let lines = std::mem::take(&mut main.lines);
        let keying = identity.keying()?;
        main.linked = lines.link(conf, &identity.keys, &keying)?;
        conf.main_conf_mut::<Keyvals>().is_in_fleet =
            main.linked.zones.iter().any(|zone| zone.store.is_some());
        for zone in &main.linked.zones {
            if zone.unit() == Unit::Usd && conf.main_conf::<Llm>().is_empty() {
                return Err(needs_prices(&zone.name).at(&zone.place));
            }
            let queue = main.linked.queue_terms(conf, zone);
            let linked =
                queue.and_then(|queue| Zone::link(conf, &keying, zone, queue, &main.linked));
            main.zones
                .push(Rc::new(linked.map_err(|error| error.at(&zone.place))?));
        }
        rejections::link(conf, &keying, &main.linked)?;
        main.latest_refusals
            .resize_with(main.linked.positions(), Default::default);
        Ok(())
    }

    fn merge(
        conf: &mut Conf<'_>,
        main: &mut Main,
        outer: &Location,
        inner: &mut Location,
    ) -> Result<()> {
        let mut address_variables = None;
        if conf.main_conf::<Tokens>().is_used() {
            address_variables = Some([
                conf.variable("binary_remote_addr")?,
                conf.variable("remote_addr")?,
            ]);
        }
        let around = Surroundings {
            return_drops_body: conf.has_return() && !conf.has_content_handler(),
            address_variables,
            is_location: conf.is_location(),
            is_part_of_location: conf.is_part_of_location(),
            filled_by_auth: conf.auth_request_variables(),
            llm: conf.loc_conf::<Llm>().clone(),
        };
        inner.block.merge(&outer.block, &main.linked, around)?;
        if let Some(usage) = &inner.block.usage {
            standing::serve_location(conf, usage)?;
        }
        if inner.block.settings.headers().legacy {
            conf.need_tick();
        }
        for limit in inner.block.limits() {
            main.zones[limit.zone.index].note_use(inner.block.is_dry_run(limit));
        }
        Ok(())
    }

    fn postconfigure(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        variables::define_for_zones(conf, &main.zones.iter().map(Rc::as_ref).collect::<Vec<_>>())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        if event == ProcessEvent::WorkerStop {
            calls::bill_running(cycle);
        }
        for zone in &cycle.main_conf::<Self>().zones {
            usage::on_process(cycle, zone, event);
        }
        if event == ProcessEvent::WorkerTick {
            let zones = cycle.main_conf::<Self>().zones.iter();
            zones
                .filter_map(|zone| zone.holds.as_ref())
                .for_each(holds::Holds::on_tick);
        }
        for memory in cycle
            .main_conf::<Self>()
            .zones
            .iter()
            .flat_map(|zone| zone.memories(cycle))
        {
            match event {
                ProcessEvent::WorkerStart => memory.table.join(nginx::process()),
                ProcessEvent::WorkerTick => memory.table.reclaim(nginx::process()),
                _ => return,
            }
        }
    }

    fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
        driver::on_response(request, event);
    }

    fn filter_head(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
        answer::filter_head(request)
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        report.zones = cycle
            .main_conf::<Self>()
            .zones
            .iter()
            .map(|zone| zone.report(cycle))
            .collect();
    }
}

impl Main {
    pub fn zone(&self, name: &str) -> Option<&Rc<Zone>> {
        self.zones.iter().find(|zone| zone.config.name == name)
    }
}
