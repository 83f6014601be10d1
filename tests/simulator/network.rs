//! Calls between hosts. As over TCP, a partition delays messages and only a reset loses them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use vshard::routing::retry::Failure;

use crate::scheduler::{FOREVER, Host, HostId, SECOND, TaskId, Time};
use crate::world::World;

#[derive(Default)]
pub struct Link {
    /// Counts the connections that have broken.
    pub resets: u32,
    pub stalled_until: Time,
    callers: Vec<TaskId>,
}

#[derive(Default)]
pub struct Network {
    links: BTreeMap<(HostId, HostId), Link>,
    pub messages: u64,
}

impl World {
    pub fn link(&mut self, a: HostId, b: HostId) -> &mut Link {
        self.network.links.entry((a.min(b), a.max(b))).or_default()
    }

    /// When a message that leaves now arrives.
    pub fn arrival(&mut self, from: HostId, to: HostId) -> Time {
        self.link(from, to).stalled_until.max(self.scheduler.now) + self.delay()
    }

    pub fn reset(&mut self, a: HostId, b: HostId) {
        self.link(a, b).resets += 1;
        for caller in std::mem::take(&mut self.link(a, b).callers) {
            self.scheduler.wake_at(self.scheduler.now, caller);
        }
        for (host, peer) in [(a, b), (b, a)] {
            self.scheduler.notify(host);
            self.prompt_monitor(host, peer);
        }
    }
}

impl Host {
    /// Runs `handler` on host `to`. The handler goes on when the caller has given up.
    pub async fn call<T: 'static>(
        &self,
        to: HostId,
        timeout: Time,
        handler: impl AsyncFnOnce(Host) -> Result<T, Failure> + 'static,
    ) -> Result<T, Failure> {
        if self.world().scheduler.processes[to].is_down {
            return Err(Failure::Unsent);
        }
        let (from, caller) = (self.id, self.world().scheduler.current);
        let connection = self.world().link(from, to).resets;
        self.world().link(from, to).callers.push(caller);
        self.world().network.messages += 1;
        let arrival = self.world().arrival(from, to);
        let (reply, reply_time) = (Rc::new(Cell::new(None)), Rc::new(Cell::new(Time::MAX)));
        let envelope = (reply.clone(), reply_time.clone());
        self.at(to).spawn(async move |server| {
            server.sleep(arrival.saturating_sub(server.now())).await;
            // What had left before a reset may still be read, and run.
            let is_broken = server.world().link(from, to).resets != connection;
            if is_broken && server.world().rng.bool() {
                return;
            }
            envelope.0.set(Some(handler(server.clone()).await));
            let mut world = server.world();
            world.network.messages += 1;
            envelope.1.set(world.arrival(to, from));
            world.scheduler.wake_at(envelope.1.get(), caller);
        });
        let is_broken = |world: &mut World| world.link(from, to).resets != connection;
        let is_over =
            |world: &mut World| reply_time.get() <= world.scheduler.now || is_broken(world);
        let is_in_time = self.wait(None, timeout, is_over).await;
        let mut world = self.world();
        world.link(from, to).callers.retain(|task| *task != caller);
        match reply.take() {
            _ if is_broken(&mut world) => Err(Failure::Lost),
            Some(reply) if is_in_time => reply,
            _ => Err(Failure::TimedOut),
        }
    }

    /// Starts a call whose result nobody waits for.
    pub fn tell(&self, to: HostId, handler: impl FnOnce(Host) + 'static) {
        let handler = async |host| {
            handler(host);
            Ok(())
        };
        self.spawn(async move |caller| _ = caller.call(to, SECOND, handler).await);
    }

    /// Runs the jobs at once, and returns their results in the order in which they end.
    pub async fn gather<T: 'static>(
        &self,
        jobs: impl IntoIterator<Item = impl AsyncFnOnce(Host) -> T + 'static>,
    ) -> Vec<T> {
        let (results, mut count) = (Rc::new(RefCell::new(Vec::new())), 0);
        for job in jobs {
            let results = results.clone();
            self.spawn(async move |host| {
                let result = job(host.clone()).await;
                results.borrow_mut().push(result);
                host.notify();
            });
            count += 1;
        }
        self.until(FOREVER, |_| results.borrow().len() == count).await;
        results.take()
    }
}
