//! Virtual time and cooperative tasks. A task is to a simulated process what a fiber is to
//! Tarantool: it runs undisturbed until it waits.

use std::cell::{RefCell, RefMut};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::world::World;

/// Microseconds.
pub type Time = u64;
pub const MS: Time = 1000;
pub const SECOND: Time = 1000 * MS;
pub const FOREVER: Time = Time::MAX / 2;

pub type HostId = usize;
pub type TaskId = usize;
/// Something to wait on. Each host has the one with its own number.
pub type Signal = usize;

#[derive(Clone, Default)]
pub struct Process {
    pub is_down: bool,
    pub frozen_until: Time,
    /// Tasks from before the last crash never run again.
    pub crashes: u32,
}

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    host: HostId,
    crashes: u32,
}

#[derive(Default)]
pub struct Scheduler {
    pub now: Time,
    pub processes: Vec<Process>,
    pub current: TaskId,
    tasks: Vec<Option<Task>>,
    ready: VecDeque<TaskId>,
    timers: BinaryHeap<Reverse<(Time, TaskId)>>,
    listeners: Vec<Vec<TaskId>>,
}

impl Scheduler {
    pub fn new(hosts: usize) -> Self {
        let (processes, listeners) = (vec![Process::default(); hosts], vec![Vec::new(); hosts]);
        Self { processes, listeners, ..Self::default() }
    }

    pub fn new_signal(&mut self) -> Signal {
        self.listeners.push(Vec::new());
        self.listeners.len() - 1
    }

    pub fn notify(&mut self, signal: Signal) {
        self.ready.extend(self.listeners[signal].drain(..));
    }

    pub fn wake_at(&mut self, time: Time, task: TaskId) {
        self.timers.push(Reverse((time, task)));
    }

    fn next(&mut self) -> Option<(TaskId, Task)> {
        loop {
            let id = self.ready.pop_front().or_else(|| {
                let Reverse((time, id)) = self.timers.pop()?;
                self.now = self.now.max(time);
                Some(id)
            })?;
            let Some(task) = &self.tasks[id] else { continue };
            let process = &self.processes[task.host];
            if process.crashes != task.crashes || process.is_down {
                self.tasks[id] = None;
            } else if process.frozen_until > self.now {
                self.wake_at(process.frozen_until, id);
            } else {
                self.current = id;
                return Some((id, self.tasks[id].take()?));
            }
        }
    }
}

/// A task's handle on the world, and on the process that it runs in.
#[derive(Clone)]
pub struct Host {
    world: Rc<RefCell<World>>,
    pub id: HostId,
}

impl Host {
    /// Runs the world until `main`, a task of host `id`, ends.
    pub fn run<F: Future<Output = ()> + 'static>(
        world: World,
        id: HostId,
        main: impl FnOnce(Host) -> F,
    ) -> World {
        let host = Self { world: Rc::new(RefCell::new(world)), id };
        let main = host.spawn(main);
        while host.world().violation.is_none() {
            let (id, mut task) = host.world().scheduler.next().expect("the main task is waiting");
            if task.future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                host.world().scheduler.tasks[id] = Some(task);
            } else if id == main {
                break;
            }
        }
        host.world().scheduler.tasks.clear();
        Rc::into_inner(host.world).expect("no task is left").into_inner()
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn at(&self, id: HostId) -> Host {
        Self { world: self.world.clone(), id }
    }

    pub fn now(&self) -> Time {
        self.world().scheduler.now
    }

    pub fn notify(&self) {
        self.world().scheduler.notify(self.id);
    }

    pub fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce(Host) -> F) -> TaskId {
        let future = Box::pin(task(self.clone()));
        let scheduler = &mut self.world().scheduler;
        let (id, crashes) = (scheduler.tasks.len(), scheduler.processes[self.id].crashes);
        scheduler.tasks.push(Some(Task { future, host: self.id, crashes }));
        scheduler.ready.push_back(id);
        id
    }

    pub async fn sleep(&self, time: Time) {
        self.wait(None, time, |_| false).await;
    }

    /// Waits for a condition on this host's own state. Returns whether it came true in time.
    pub async fn until(&self, timeout: Time, condition: impl FnMut(&mut World) -> bool) -> bool {
        self.wait(Some(self.id), timeout, condition).await
    }

    pub async fn wait(
        &self,
        signal: Option<Signal>,
        timeout: Time,
        mut condition: impl FnMut(&mut World) -> bool,
    ) -> bool {
        let (deadline, mut needs_timer) = (self.now() + timeout, timeout < FOREVER);
        poll_fn(|_| {
            let world = &mut *self.world();
            let is_true = condition(world);
            let scheduler = &mut world.scheduler;
            if is_true || scheduler.now >= deadline {
                return Poll::Ready(is_true);
            }
            if std::mem::take(&mut needs_timer) {
                scheduler.wake_at(deadline, scheduler.current);
            }
            if let Some(listeners) = signal.map(|signal| &mut scheduler.listeners[signal])
                && !listeners.contains(&scheduler.current)
            {
                listeners.push(scheduler.current);
            }
            Poll::Pending
        })
        .await
    }
}
