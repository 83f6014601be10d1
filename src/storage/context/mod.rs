//! What every part of a storage is handed: the config, and the means of waiting for one another.

pub mod place;
pub mod service;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::Signal;
use crate::storage::context::place::Place;
use crate::storage::context::service::{Next, Service};
use crate::storage::host::Tasks;

/// Instances that start together miss each other for a while, which is no cause for an alert.
const STARTING_TIME: Duration = seconds(5.0);

pub struct Context<H> {
    pub host: H,
    place: RefCell<Rc<Place>>,
    /// When the first `cfg` ended.
    opened_at: Cell<Option<Instant>>,
    /// Announces a change of the role or of `_bucket`, and the end of what others wait for.
    pub changed: Signal,
    /// Announces whatever may let a waiting map-reduce call or transfer take its turn.
    pub unblocked: Signal,
    reconcile: OnceCell<Box<dyn Fn()>>,
}

impl<H: Tasks> Context<H> {
    pub fn new(host: H, place: Place) -> Rc<Self> {
        Rc::new(Self {
            host,
            place: RefCell::new(Rc::new(place)),
            opened_at: Cell::default(),
            changed: Signal::default(),
            unblocked: Signal::default(),
            reconcile: OnceCell::new(),
        })
    }

    pub fn place(&self) -> Rc<Place> {
        self.place.borrow().clone()
    }

    /// Returns the place that it had.
    pub fn move_to(&self, place: Place) -> Rc<Place> {
        self.place.replace(Rc::new(place))
    }

    /// Whether no other config has been applied since.
    pub fn is_at(&self, place: &Rc<Place>) -> bool {
        Rc::ptr_eq(&self.place.borrow(), place)
    }

    /// The first `cfg` has ended.
    pub fn is_open(&self) -> bool {
        self.opened_at.get().is_some()
    }

    pub fn open(&self) {
        self.opened_at.set(Some(self.host.now()));
    }

    pub fn set_reconcile(&self, reconcile: impl Fn() + 'static) {
        _ = self.reconcile.set(Box::new(reconcile));
    }

    /// Has the storage start or stop its services, after a part has changed what they depend on.
    pub fn reconcile(&self) {
        self.reconcile.get().inspect(|reconcile| reconcile());
    }

    /// A service's problem, once it is more than a matter of moments.
    pub fn lasting_problem(&self, service: &Service) -> Option<String> {
        let now = self.host.now();
        let has_started = self.opened_at.get().is_none_or(|at| now > at + STARTING_TIME);
        service.lasting_problem(now).filter(|_| has_started)
    }
}

/// A part's hold on itself, for the tasks that it starts.
pub struct This<T>(Weak<T>);

impl<T: 'static> This<T> {
    pub fn make(part: impl FnOnce(Self) -> T) -> Rc<T> {
        Rc::new_cyclic(|weak| part(Self(weak.clone())))
    }

    pub fn get(&self) -> Rc<T> {
        self.0.upgrade().expect("the part is borrowed, so it lives")
    }

    pub fn spawn(
        &self,
        host: &impl Tasks,
        name: &'static str,
        task: impl AsyncFnOnce(Rc<T>) + 'static,
    ) {
        let part = self.get();
        host.spawn(name, Box::pin(async move { task(part).await }));
    }

    /// Starts, wakes or stops the service that repeats `step`.
    pub fn set_running(
        &self,
        host: &impl Tasks,
        service: &Rc<Service>,
        should_run: bool,
        step: impl AsyncFn(&T) -> Next + 'static,
    ) {
        let part = self.get();
        service.set_running(host, should_run, async move || step(&part).await);
    }
}
