//! A background task that repeats one step, at the pause that the step asks for or when woken.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use serde::Serialize;

use crate::protocol::network::Level;
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Signal, Wait};
use crate::storage::host::Tasks;

const FIRST_BACKOFF: Duration = seconds(0.02);
const LONGEST_BACKOFF: Duration = seconds(2.0);
/// Problems come and go in normal work. One that lasts this long is reported.
const LASTING_TIME: Duration = seconds(2.0);

/// When the next step is due, and what is wrong meanwhile.
pub struct Next {
    /// With none, the service backs off.
    pub pause: Option<Duration>,
    pub problem: Option<String>,
}

impl Next {
    pub fn after(pause: Duration) -> Self {
        Self { pause: Some(pause), problem: None }
    }

    pub fn retry(problem: Option<String>) -> Self {
        Self { pause: None, problem }
    }
}

/// A service's entry in `vshard.storage.info`.
#[derive(Clone, Debug, Serialize)]
pub struct ServiceInfo {
    pub name: &'static str,
    pub status: &'static str,
    pub status_idx: u64,
    pub activity: &'static str,
    pub error: String,
}

pub struct Service {
    name: &'static str,
    /// Odd while it runs. A task of an earlier run ends after its step.
    run: Cell<u64>,
    is_due: Cell<bool>,
    woken: Signal,
    activity: Cell<&'static str>,
    steps: Cell<u64>,
    /// Why the last step failed, and since when steps have failed.
    problem: RefCell<Option<(String, Instant)>>,
}

impl Service {
    pub fn new(name: &'static str) -> Rc<Self> {
        Rc::new(Self {
            name,
            run: Cell::new(0),
            is_due: Cell::new(false),
            woken: Signal::default(),
            activity: Cell::new("starting"),
            steps: Cell::new(0),
            problem: RefCell::new(None),
        })
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn is_running(&self) -> bool {
        self.run.get() % 2 == 1
    }

    /// A wakeup during a step brings on another step.
    pub fn wake(&self) {
        self.is_due.set(true);
        self.woken.announce();
    }

    /// A step that is under way runs to its end.
    pub fn stop(&self) {
        if self.is_running() {
            self.run.update(|run| run + 1);
            self.problem.take();
            self.wake();
        }
    }

    pub fn set_activity(&self, activity: &'static str) {
        self.activity.set(activity);
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().as_ref().map(|(text, _)| text.clone())
    }

    pub fn lasting_problem(&self, now: Instant) -> Option<String> {
        let is_lasting = self.problem.borrow().as_ref()?.1 + LASTING_TIME < now;
        self.problem().filter(|_| is_lasting)
    }

    pub fn info(&self) -> Option<ServiceInfo> {
        let problem = self.problem();
        self.is_running().then(|| ServiceInfo {
            name: self.name,
            status: if problem.is_some() { "error" } else { "ok" },
            status_idx: self.steps.get(),
            activity: self.activity.get(),
            error: problem.unwrap_or_default(),
        })
    }

    async fn repeat(&self, host: &impl Tasks, run: u64, step: impl AsyncFn() -> Next) {
        let (mut backoff, mut logged) = (FIRST_BACKOFF, None);
        while self.run.get() == run {
            self.is_due.set(false);
            let Next { pause, problem } = step().await;
            if self.run.get() != run {
                return;
            }
            let (last, since) = self.problem.take().unzip();
            // A first failure is often gone by the second try.
            if problem != logged && (problem == last || problem.is_none()) {
                logged.clone_from(&problem);
                problem
                    .iter()
                    .for_each(|text| host.log(Level::Warn, "%s: %s", &[&self.name, text]));
            }
            self.problem.replace(problem.map(|text| (text, since.unwrap_or(host.now()))));
            self.steps.update(|steps| steps + 1);
            self.activity.set(if pause.is_some() { "idling" } else { "backoff" });
            let wait = if self.is_due.get() { Duration::ZERO } else { pause.unwrap_or(backoff) };
            backoff = pause.map_or((backoff * 2).min(LONGEST_BACKOFF), |_| FIRST_BACKOFF);
            host.by(host.after(wait), self.woken.next()).await;
            // After news, the peers that it waits for are about to act too.
            if self.is_due.get() {
                backoff = FIRST_BACKOFF;
            }
        }
    }

    /// Starts, wakes or stops it.
    pub fn set_running(
        self: &Rc<Self>,
        host: &impl Tasks,
        should_run: bool,
        step: impl AsyncFn() -> Next + 'static,
    ) {
        if !should_run {
            return self.stop();
        } else if self.is_running() {
            return self.wake();
        }
        self.run.update(|run| run + 1);
        self.set_activity("starting");
        let (service, run, own_host) = (self.clone(), self.run.get(), host.clone());
        let task = async move {
            // After a panic, the next `reconcile` finds it stopped.
            let _end = Finally(|| _ = (service.run.get() == run).then(|| service.stop()));
            service.repeat(&own_host, run, step).await;
        };
        host.spawn(self.name, Box::pin(task));
    }
}
