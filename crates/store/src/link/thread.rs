//! The thread: hands each call to its store, and sends replies and changes of health back.

use super::cluster::Cluster;
use super::connection::within;
use super::dialer::Dialer;
use super::server::Server;
use super::{Health, Inbox, Job, Message};
use crate::url::Topology;
use crate::{Call, Endpoint, Result, Value};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};

pub(super) fn start(
    endpoints: Vec<Endpoint>,
    inbox: Arc<Inbox>,
) -> std::io::Result<mpsc::UnboundedSender<Job>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    // `Link` bounds what it sends.
    let (sender, jobs) = mpsc::unbounded_channel();
    std::thread::Builder::new()
        .name("limit_id store".to_owned())
        .spawn(move || {
            LocalSet::new().block_on(&runtime, serve(endpoints, inbox, jobs));
            // A name lookup may hang.
            runtime.shutdown_background();
        })?;
    Ok(sender)
}

async fn serve(
    endpoints: Vec<Endpoint>,
    inbox: Arc<Inbox>,
    mut jobs: mpsc::UnboundedReceiver<Job>,
) {
    let outbox = Rc::new(Outbox {
        messages: RefCell::default(),
        inbox,
    });
    let start = |(store, endpoint)| {
        let outbox = Rc::clone(&outbox);
        let reported = RefCell::new(None);
        Store::start(Rc::new(endpoint), move |health| {
            if reported.replace(Some(health.clone())).as_ref() != Some(&health) {
                outbox.send(Message::Health { store, health });
            }
        })
    };
    let stores: Vec<Store> = endpoints.into_iter().enumerate().map(start).collect();
    while let Some(Job {
        store,
        number,
        call,
    }) = jobs.recv().await
    {
        let store = stores[store].clone();
        let outbox = Rc::clone(&outbox);
        spawn_local(async move {
            let reply = store.run(&call).await;
            outbox.send(Message::Reply { number, reply });
        });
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

#[derive(Clone)]
enum Store {
    Server(Rc<Server>),
    Cluster(Rc<Cluster>),
}

impl Store {
    fn start(endpoint: Rc<Endpoint>, report: impl Fn(Health) + 'static) -> Self {
        if endpoint.url.topology == Topology::Cluster {
            let cluster = Rc::new(Cluster::new(endpoint, report));
            spawn_local(Rc::clone(&cluster).keep_mapped());
            return Self::Cluster(cluster);
        }
        let server = Rc::new(Server::new(endpoint.timeout));
        let watched = Rc::clone(&server);
        spawn_local(async move {
            watched
                .keep_connected(Dialer::new(&endpoint, None), report)
                .await
        });
        Self::Server(server)
    }

    async fn run(&self, call: &Call) -> Result<Value> {
        match self {
            Self::Server(server) => Ok(server.run(call, false).await??),
            Self::Cluster(cluster) => within(cluster.endpoint.timeout, cluster.run(call)).await,
        }
    }
}
