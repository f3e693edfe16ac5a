//! The thread: runs calls side by side on one connection per store, and watches each store's health.

use super::connection::{CONNECT_TIMEOUT, Connection, Dialer, within};
use super::{Inbox, Job, Message};
use crate::{Call, Endpoint, Failure, Value};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Calls that keep failing on a healthy store must not turn into a stream of probes.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(50);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

pub(super) fn start(endpoints: Vec<Endpoint>, inbox: Arc<Inbox>) -> std::io::Result<mpsc::UnboundedSender<Job>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // `Link` bounds what it sends.
    let (sender, jobs) = mpsc::unbounded_channel();
    std::thread::Builder::new().name("limit_id store".to_owned()).spawn(move || {
        LocalSet::new().block_on(&runtime, serve(endpoints, inbox, jobs));
        // A name lookup may hang.
        runtime.shutdown_background();
    })?;
    Ok(sender)
}

async fn serve(endpoints: Vec<Endpoint>, inbox: Arc<Inbox>, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let outbox = Rc::new(Outbox { messages: RefCell::default(), inbox });
    let stores: Vec<Rc<Store>> = endpoints.iter().map(|endpoint| Rc::new(Store::new(endpoint.timeout))).collect();
    for (index, (store, endpoint)) in stores.iter().cloned().zip(endpoints).enumerate() {
        let outbox = Rc::clone(&outbox);
        let report = move |health| outbox.send(Message::Health { store: index, health });
        spawn_local(async move { store.keep_connected(Dialer::new(endpoint), report).await });
    }
    while let Some(Job { store, number, call }) = jobs.recv().await {
        let (store, outbox) = (Rc::clone(&stores[store]), Rc::clone(&outbox));
        spawn_local(async move { outbox.send(Message::Reply { number, reply: store.run(&call).await }) });
    }
}

/// Gathers the replies that one read brought, so that they wake the event loop once.
struct Outbox {
    messages: RefCell<Vec<Message>>,
    inbox: Arc<Inbox>,
}

impl Outbox {
    fn send(self: &Rc<Self>, message: Message) {
        let mut messages = self.messages.borrow_mut();
        if messages.is_empty() {
            let outbox = Rc::clone(self);
            spawn_local(async move { outbox.inbox.post(&mut outbox.messages.borrow_mut()) });
        }
        messages.push(message);
    }
}

enum State {
    /// Until the first attempt to connect has ended, calls wait for it.
    Starting,
    Up(Connection),
    Down,
}

struct Store {
    state: watch::Sender<State>,
    trouble: Notify,
    timeout: Duration,
}

impl Store {
    fn new(timeout: Duration) -> Self {
        Self { state: watch::Sender::new(State::Starting), trouble: Notify::new(), timeout }
    }

    async fn run(&self, call: &Call) -> Result<Value, Failure> {
        let reply = within(self.timeout, async { self.connection().await?.run(call).await }).await;
        reply.inspect_err(|_| self.trouble.notify_one())
    }

    async fn connection(&self) -> Result<Connection, Failure> {
        let mut states = self.state.subscribe();
        match states.wait_for(|state| !matches!(state, State::Starting)).await.as_deref() {
            Ok(State::Up(connection)) => Ok(connection.clone()),
            _ => Err(Failure::Down),
        }
    }

    /// The breaker. A store is down from a failed probe until a new connection passes one.
    async fn keep_connected(&self, mut dialer: Dialer, report: impl Fn(Result<(), Failure>)) {
        let mut reported = None;
        loop {
            let failure = match self.connect(&mut dialer).await {
                Ok(connection) => {
                    self.state.send_replace(State::Up(connection.clone()));
                    reported = None;
                    report(Ok(()));
                    self.watch(&mut dialer, connection).await
                }
                Err(failure) => failure,
            };
            self.state.send_replace(State::Down);
            if reported.replace(failure.clone()).as_ref() != Some(&failure) {
                report(Err(failure));
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    async fn connect(&self, dialer: &mut Dialer) -> Result<Connection, Failure> {
        // Finding the servers and connecting to them may each meet one that hangs.
        let mut connection = within(3 * CONNECT_TIMEOUT, dialer.connect()).await?;
        within(self.timeout, connection.probe()).await?;
        Ok(connection)
    }

    /// Returns at the second failure in a row, of a call or a probe.
    async fn watch(&self, dialer: &mut Dialer, mut connection: Connection) -> Failure {
        loop {
            let call_failed = timeout(PROBE_INTERVAL, self.trouble.notified()).await.is_ok();
            let mut health = within(self.timeout, connection.probe()).await;
            if health.is_err() && !call_failed {
                health = within(self.timeout, connection.probe()).await;
            }
            if let Err(failure) = health {
                return failure;
            }
            if !call_failed && dialer.has_master_moved().await {
                return Failure::Error("the sentinels have chosen another master".to_owned());
            }
            sleep(MIN_PROBE_INTERVAL).await;
        }
    }
}
