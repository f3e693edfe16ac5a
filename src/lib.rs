//! An nginx module that limits requests by identity.
//!
//! A request goes through [`stage`]s. Each one [`identify`]s the caller, has the engine or a
//! [`store`] decide, and may [`answer`] with a refusal. The response then [`settle`]s the cost.

mod answer;
mod api;
mod config;
mod confirm;
mod context;
mod idempotency;
mod identify;
mod journal;
mod memory;
mod nginx;
mod settle;
mod stage;
mod state;
mod store;
mod upkeep;
mod variables;

use config::{Location, Main};
use context::{Context, Ticket};
use nginx::upstream::{Ending, Exchange};
use nginx::{Conf, ConfError, Directive, Filtered, Flow, Module, OutOfMemory, Request};

/// Often enough for a killed worker's slots to return within two seconds.
const TICK_MILLISECONDS: usize = 500;

struct LimitId;

impl Module for LimitId {
    type Main = Main;
    type Location = Location;
    type Context<'r> = Context<'r>;
    type Visit = api::Visit;
    type Ticket = Ticket;

    const DIRECTIVES: &'static [Directive] = config::DIRECTIVES;

    fn define_variables(conf: &Conf<'_>) -> Result<(), ConfError> {
        variables::define(conf)?;
        idempotency::define_variables(conf)
    }

    fn link(conf: &Conf<'_>) -> Result<(), ConfError> {
        conf.main().link(conf)
    }

    fn merge(conf: &Conf<'_>, outer: &Location, inner: &mut Location) -> Result<(), ConfError> {
        inner.merge(conf, outer)
    }

    fn install(conf: &Conf<'_>) -> Result<(), ConfError> {
        conf.main().phases.borrow().iter().try_for_each(|&phase| conf.join_phase(phase))?;
        variables::define_for_keys(conf)
    }

    fn start_master(main: &'static Main) {
        state::load(main);
    }

    fn needs_upkeep(main: &'static Main) -> bool {
        upkeep::is_needed(main)
    }

    fn upkeep(main: &'static Main) {
        upkeep::run(main);
    }

    fn stop_master(main: &'static Main) {
        state::save(main);
    }

    fn start_worker(main: &'static Main) {
        main.zones().iter().filter_map(|zone| zone.memory.get()).for_each(|memory| memory.table.join(nginx::process()));
        store::start_worker(main);
        idempotency::start_worker(main);
        nginx::every(TICK_MILLISECONDS, tick);
    }

    fn stop_worker(main: &'static Main) {
        journal::flush(main.zones());
        idempotency::stop_worker();
        store::stop_worker(main);
    }

    #[inline]
    fn before_rewrite(request: Request<'_>) -> Flow {
        stage::before_rewrite(request)
    }

    fn on_return(request: Request<'_>) -> Flow {
        stage::on_return(request)
    }

    #[inline(always)]
    fn before_access(request: Request<'_>) -> Flow {
        stage::before_access(request)
    }

    #[inline(always)]
    fn after_access(request: Request<'_>) -> Flow {
        stage::after_access(request)
    }

    fn on_body_part<'r>(request: Request<'r>, context: &'r Context<'r>, length: u64) -> Flow {
        stage::on_body_part(request, context, length)
    }

    fn serve(request: Request<'_>, visit: &api::Visit) -> nginx::Step {
        api::serve(request, visit)
    }

    fn redeem<'r>(request: Request<'r>, context: &Context<'r>, tickets: &[Ticket]) -> Result<(), OutOfMemory> {
        request.pool().room_for(tickets.len()).map(|room| context.start_with(room, tickets))
    }

    #[inline(always)]
    fn watches_response(request: Request<'_>) -> bool {
        request.context().is_some_and(|context| context.watches_response.get())
    }

    fn on_response_header(request: Request<'_>) -> Result<Filtered<'_>, OutOfMemory> {
        let Some(context) = request.context() else { return Ok(Filtered::Unchanged) };
        if context.answer.get().is_none() {
            settle::refund(request, context);
            confirm::on_response(request, context);
        }
        idempotency::on_response_header(request, context);
        answer::on_response_header(request, context)
    }

    #[inline]
    fn exchange(request: Request<'_>) -> Option<&Exchange> {
        idempotency::exchange(request)
    }

    fn on_response_whole(request: Request<'_>, ending: Ending) {
        idempotency::on_response_whole(request, ending);
    }

    fn on_exchange_end(request: Request<'_>) {
        idempotency::on_exchange_end(request);
    }

    fn on_response_end(request: Request<'_>) {
        if let Some(context) = request.context() {
            settle::finish(request, context);
        }
    }

    fn release(context: &Context<'_>) {
        settle::free_slots(context);
    }
}

fn tick(main: &'static Main) {
    journal::tick(main.zones());
    main.zones().iter().filter_map(|zone| zone.memory.get()).for_each(|memory| memory.table.reclaim(nginx::process()));
    idempotency::tick(main);
    if nginx::manager::is_only_process() {
        upkeep::run(main);
    }
}
