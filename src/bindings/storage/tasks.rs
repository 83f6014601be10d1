//! Lets fibers run futures; lua/vshard/driver.lua is the other half. A fiber polls its task, and
//! is told to wait or to carry out an effect. So no fiber yields inside a Rust frame.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use mlua::{Function, IntoLuaMulti, Lua, MultiValue, Result, Value};

use crate::bindings::Exports;
use crate::protocol::time::{FOREVER, Instant, Seconds};
use crate::protocol::wait::Finally;

/// Tasks, tickets and timers share one counter. A Lua number holds it exactly.
pub type Id = u64;

/// What a task gives its caller: a value, or nil and an error.
pub type Outcome = (Value, Value);

/// How an effect ended: whether it went well, its value or error, and a detail.
pub type Reply = (bool, Value, Value);

struct Task {
    /// Absent while it is being polled.
    future: Cell<Option<Pin<Box<dyn Future<Output = Outcome>>>>>,
    waker: Waker,
    /// Signals the fiber that waits for a task.
    wake: Function,
    is_woken: Cell<bool>,
    is_waiting: Cell<bool>,
    timers: RefCell<BTreeMap<(Instant, Id), Waker>>,
    /// Effects that the fiber has yet to carry out: a ticket, a function and its arguments.
    effects: RefCell<Vec<(Id, MultiValue)>>,
}

#[derive(Default)]
struct Ticket {
    reply: Option<Reply>,
    waker: Option<Waker>,
}

#[derive(Default)]
struct Tasks {
    last_id: Cell<Id>,
    all: RefCell<HashMap<Id, Rc<Task>>>,
    tickets: RefCell<HashMap<Id, Ticket>>,
    current: RefCell<Option<Rc<Task>>>,
}

thread_local! {
    // It holds Lua values, and the thread may end after its Lua has.
    static TASKS: ManuallyDrop<Tasks> = ManuallyDrop::default();
}

pub fn new_id() -> Id {
    TASKS.with(|tasks| tasks.last_id.replace(tasks.last_id.get() + 1) + 1)
}

fn find(id: Id) -> Option<Rc<Task>> {
    TASKS.with(|tasks| tasks.all.borrow().get(&id).cloned())
}

fn current() -> Rc<Task> {
    TASKS.with(|tasks| tasks.current.borrow().clone()).expect("only a task waits")
}

struct TaskWaker(Id);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(task) = find(self.0) {
            task.is_woken.set(true);
            if task.is_waiting.take() {
                // If this fails, the fiber finds out at its next timer.
                _ = task.wake.call::<()>(self.0);
            }
        }
    }
}

pub fn add(wake: Function, future: Pin<Box<dyn Future<Output = Outcome>>>) -> Id {
    let id = new_id();
    let task = Task {
        future: Cell::new(Some(future)),
        waker: Arc::new(TaskWaker(id)).into(),
        wake,
        is_woken: Cell::new(false),
        is_waiting: Cell::new(false),
        timers: RefCell::default(),
        effects: RefCell::default(),
    };
    TASKS.with(|tasks| tasks.all.borrow_mut().insert(id, Rc::new(task)));
    id
}

pub async fn sleep_until(time: Instant) {
    let (task, key, mut is_set) = (current(), (time, new_id()), false);
    let _unset = Finally(|| _ = task.timers.borrow_mut().remove(&key));
    poll_fn(|context| {
        let mut timers = task.timers.borrow_mut();
        if std::mem::replace(&mut is_set, true) && !timers.contains_key(&key) {
            return Poll::Ready(());
        }
        timers.insert(key, context.waker().clone());
        Poll::Pending
    })
    .await;
}

/// A ticket for Lua to `complete`, and the wait for that.
pub fn ticket() -> (Id, impl Future<Output = Reply>) {
    let id = new_id();
    TASKS.with(|tasks| tasks.tickets.borrow_mut().insert(id, Ticket::default()));
    let listing = Finally(move || _ = TASKS.with(|tasks| tasks.tickets.borrow_mut().remove(&id)));
    let reply = poll_fn(move |context| {
        let _listed = &listing;
        TASKS.with(|tasks| {
            let mut tickets = tasks.tickets.borrow_mut();
            let ticket = tickets.entry(id).or_default();
            ticket.waker = Some(context.waker().clone());
            ticket.reply.take().map_or(Poll::Pending, Poll::Ready)
        })
    });
    (id, reply)
}

fn complete(id: Id, reply: Reply) {
    let waker = TASKS.with(|tasks| {
        let mut tickets = tasks.tickets.borrow_mut();
        let ticket = tickets.get_mut(&id)?;
        ticket.reply = Some(reply);
        ticket.waker.take()
    });
    waker.into_iter().for_each(Waker::wake);
}

/// Has the task's own fiber call a function, which may yield. Its other branches stand meanwhile.
pub async fn effect(function_and_arguments: MultiValue) -> Reply {
    let (id, reply) = ticket();
    current().effects.borrow_mut().push((id, function_and_arguments));
    reply.await
}

/// Returns `'done', value, error`; `'wait', seconds`; `'effect', ticket, function, arguments...`;
/// or `'failed', text` after a panic. Nothing is returned for a task that has ended.
pub fn poll(lua: &Lua, id: Id, now: Instant) -> Result<MultiValue> {
    let Some((mut future, task)) = find(id).and_then(|task| Some((task.future.take()?, task)))
    else {
        return Ok(MultiValue::new());
    };
    task.is_waiting.set(false);
    let later = task.timers.borrow_mut().split_off(&(now, Id::MAX));
    task.timers.replace(later).into_values().for_each(Waker::wake);
    task.is_woken.set(false);

    let outer = TASKS.with(|tasks| tasks.current.replace(Some(task.clone())));
    let context = &mut Context::from_waker(&task.waker);
    let progress = catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context)));
    TASKS.with(|tasks| tasks.current.replace(outer));
    if !matches!(progress, Ok(Poll::Pending)) {
        TASKS.with(|tasks| tasks.all.borrow_mut().remove(&id));
    }
    match progress {
        Ok(Poll::Ready((value, error))) => return ("done", value, error).into_lua_multi(lua),
        Ok(Poll::Pending) => task.future.set(Some(future)),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            return ("failed", format!("internal error: {text}")).into_lua_multi(lua);
        }
    }
    if let Some((ticket, call)) = task.effects.borrow_mut().pop() {
        return ("effect", ticket, call).into_lua_multi(lua);
    }
    let soonest = task.timers.borrow().keys().next().map(|&(time, _)| time - now);
    task.is_waiting.set(true);
    let pause = if task.is_woken.get() { Duration::ZERO } else { soonest.unwrap_or(FOREVER) };
    ("wait", Seconds(pause)).into_lua_multi(lua)
}

pub fn export(exports: &Exports) -> Result<()> {
    exports.function("poll_task", |lua, (id, now)| poll(lua, id, now))?;
    exports.function("drop_task", |_, id: Id| {
        let task = TASKS.with(|tasks| tasks.all.borrow_mut().remove(&id));
        // A future that sleeps holds its task.
        drop(task.and_then(|task| task.future.take()));
        Ok(())
    })?;
    exports.function("complete", |_, (id, is_ok, value, detail)| {
        complete(id, (is_ok, value, detail));
        Ok(())
    })
}
