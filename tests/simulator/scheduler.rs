//! Virtual time and cooperative tasks. A task is to a simulated process what a fiber is to
//! Tarantool: it runs undisturbed until it waits.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use vshard::protocol::network::Task;

pub const MS: Time = 0.001;
/// What a yield takes at least, so that a loop which never waits still lets time pass.
pub const TICK: Time = 0.01 * MS;

/// Simulated seconds, since the start of a run or between two moments.
pub type Time = f64;
pub const FOREVER: Time = 1e9;

pub type HostId = usize;
/// A time's bits, which order as the times do, and a serial number.
type TimerKey = (u64, u64);

thread_local! {
    /// A waker must be `Send`, so it cannot hold the queue itself.
    static READY: RefCell<VecDeque<usize>> = const { RefCell::new(VecDeque::new()) };
}

struct Alarm {
    slot: usize,
    is_queued: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.load(Relaxed) {
            self.is_queued.store(true, Relaxed);
            READY.with_borrow_mut(|ready| ready.push_back(self.slot));
        }
    }
}

struct Slot {
    task: Option<Task>,
    host: HostId,
    starts_at: Time,
    /// Its place among the tasks that a freeze holds up, which it keeps if the freeze goes on.
    held_as: Option<u64>,
    alarm: Arc<Alarm>,
}

pub struct Scheduler {
    now: Cell<Time>,
    slots: RefCell<Vec<Slot>>,
    free: RefCell<Vec<usize>>,
    timers: RefCell<BTreeMap<TimerKey, Waker>>,
    serial: Cell<u64>,
    pub frozen_until: Vec<Cell<Time>>,
    /// How often a task has run.
    pub polls: Cell<u64>,
}

impl Scheduler {
    /// A thread runs one scheduler at a time.
    pub fn new(hosts: usize) -> Self {
        READY.with_borrow_mut(VecDeque::clear);
        Self {
            now: Cell::new(0.0),
            slots: RefCell::default(),
            free: RefCell::default(),
            timers: RefCell::default(),
            serial: Cell::new(0),
            frozen_until: vec![Cell::new(0.0); hosts],
            polls: Cell::new(0),
        }
    }

    pub fn now(&self) -> Time {
        self.now.get()
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn wake_at(&self, time: Time, waker: Waker) -> TimerKey {
        let key = (time.max(self.now()).to_bits(), self.next_serial());
        self.timers.borrow_mut().insert(key, waker);
        key
    }

    pub fn spawn_at(&self, host: HostId, starts_at: Time, task: Task) {
        let mut slots = self.slots.borrow_mut();
        let number = self.free.borrow_mut().pop().unwrap_or_else(|| {
            let alarm = Arc::new(Alarm { slot: slots.len(), is_queued: AtomicBool::new(false) });
            slots.push(Slot { task: None, host, starts_at, held_as: None, alarm });
            slots.len() - 1
        });
        let slot = &mut slots[number];
        (slot.task, slot.host, slot.starts_at, slot.held_as) = (Some(task), host, starts_at, None);
        if starts_at > self.now() {
            self.wake_at(starts_at, slot.alarm.clone().into());
        } else {
            slot.alarm.wake_by_ref();
        }
    }

    /// Drops the waiting tasks of the chosen hosts.
    pub fn end_tasks(&self, is_chosen: impl Fn(HostId) -> bool) {
        let mut ended = Vec::new();
        for (number, slot) in self.slots.borrow_mut().iter_mut().enumerate() {
            if let Some(task) = slot.task.take_if(|_| is_chosen(slot.host)) {
                ended.push(task);
                self.free.borrow_mut().push(number);
            }
        }
    }

    /// Runs the next task until it waits, or lets time pass.
    pub fn step(&self) {
        let Some(number) = READY.with_borrow_mut(VecDeque::pop_front) else {
            let timer = self.timers.borrow_mut().pop_first();
            let ((time, _), waker) = timer.expect("the main task waits for a time");
            self.now.set(f64::from_bits(time));
            return waker.wake();
        };
        let mut slots = self.slots.borrow_mut();
        let slot = &mut slots[number];
        slot.alarm.is_queued.store(false, Relaxed);
        // A slot's last task may have left a waker behind.
        if slot.task.is_none() || slot.starts_at > self.now() {
            return;
        }
        let (waker, thaw) = (Waker::from(slot.alarm.clone()), self.frozen_until[slot.host].get());
        if thaw > self.now() {
            let serial = *slot.held_as.get_or_insert_with(|| self.next_serial());
            self.timers.borrow_mut().insert((thaw.to_bits(), serial), waker);
            return;
        }
        slot.held_as = None;
        let mut task = slot.task.take().expect("it was there");
        drop(slots);
        self.polls.update(|polls| polls + 1);
        if task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            self.slots.borrow_mut()[number].task = Some(task);
        } else {
            self.free.borrow_mut().push(number);
        }
    }

    /// Always yields.
    pub fn sleep_until(&self, time: Time) -> Sleep<'_> {
        Sleep { scheduler: self, time: time.max(self.now() + TICK), timer: None }
    }
}

pub struct Sleep<'a> {
    scheduler: &'a Scheduler,
    time: Time,
    timer: Option<TimerKey>,
}

impl Future for Sleep<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        if self.scheduler.now() >= self.time {
            return Poll::Ready(());
        }
        if self.timer.is_none() && self.time < FOREVER {
            self.timer = Some(self.scheduler.wake_at(self.time, context.waker().clone()));
        }
        Poll::Pending
    }
}

impl Drop for Sleep<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.timer.filter(|_| self.time > self.scheduler.now()) {
            self.scheduler.timers.borrow_mut().remove(&key);
        }
    }
}

/// A value that one task waits for and another gives.
pub struct Promise<T> {
    value: Cell<Option<T>>,
    waker: Cell<Option<Waker>>,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { value: Cell::new(None), waker: Cell::new(None) }
    }
}

impl<T> Promise<T> {
    pub fn keep(&self, value: T) {
        self.value.set(Some(value));
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    pub async fn value(&self) -> T {
        std::future::poll_fn(|context| {
            self.value.take().map(Poll::Ready).unwrap_or_else(|| {
                self.waker.set(Some(context.waker().clone()));
                Poll::Pending
            })
        })
        .await
    }
}
