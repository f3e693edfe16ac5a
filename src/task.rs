//! Work of several steps that waits for stores, as futures that their replies drive on.

use limit_id_store::CallError;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

thread_local!(static RUNNING: RefCell<Option<Rc<Task>>> = const { RefCell::new(None) });

/// It lasts while its owner has it, or a store has yet to reply to it.
pub struct Task {
    future: RefCell<Option<Pin<Box<dyn Future<Output = ()>>>>>,
    awaits_reply: Cell<bool>,
    /// Called when a reply has driven it to its end, or to [`next_turn`].
    on_pause: Box<dyn Fn()>,
}

impl Task {
    pub fn new(
        future: impl Future<Output = ()> + 'static,
        on_pause: impl Fn() + 'static,
    ) -> Rc<Self> {
        let future = RefCell::new(Some(Box::pin(future) as _));
        Rc::new(Self {
            future,
            awaits_reply: Cell::new(false),
            on_pause: Box::new(on_pause),
        })
    }

    /// Runs it as far as it gets, and says whether it then waits for a store.
    pub fn run(self: &Rc<Self>) -> bool {
        // It is borrowed if a reply comes as it is asked for.
        if let Ok(mut future) = self.future.try_borrow_mut() {
            let outer = RUNNING.replace(Some(Rc::clone(self)));
            future.take_if(|future| {
                future
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()))
                    .is_ready()
            });
            RUNNING.set(outer);
        }
        self.awaits_reply.get()
    }
}

/// For work that nobody waits for, and that needs no [`next_turn`].
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    Task::new(future, || ()).run();
}

/// `ask` gets the function to hand the reply to.
pub async fn reply<T: 'static>(
    ask: impl FnOnce(Box<dyn FnOnce(Result<T, CallError>)>) -> Result<(), CallError>,
) -> Result<T, CallError> {
    let task = RUNNING.with_borrow(Clone::clone).ok_or(CallError::Down)?;
    let place = Rc::new(Cell::new(None));
    let filled = Rc::clone(&place);
    let owner = Rc::downgrade(&task);
    ask(Box::new(move |reply| {
        filled.set(Some(reply));
        task.awaits_reply.set(false);
        if !task.run() {
            (task.on_pause)();
        }
    }))?;
    poll_fn(|_| {
        let reply = place.take();
        if let Some(task) = owner.upgrade() {
            task.awaits_reply.set(reply.is_none());
        }
        reply.map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// Lets other requests run. The task's owner must run it again.
pub async fn next_turn() {
    let mut has_paused = false;
    poll_fn(|_| {
        if std::mem::replace(&mut has_paused, true) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}
