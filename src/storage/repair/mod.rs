//! A master's side of `vshard doctor --repair`, whose plan is made in `crate::status::repair`. Each
//! step names the record that the plan was made for, and does nothing if that has changed.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::protocol::error::{Error, Result};
use crate::protocol::network::{Level, Session};
use crate::protocol::time::{Instant, seconds};
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::{BucketTestGc, RowsPage};
use crate::storage::context::{Context, This};
use crate::storage::host::{Change, Chunk, Host};
use crate::storage::records::{Records, Withholder, admission};
use crate::storage::replication::replicas::{Pacer, Replicas};
use crate::storage::role::{Epoch, Role};

/// A bucket that is dropped by force waits this long for the calls that use it.
const DROP_PATIENCE: Duration = seconds(1.0);
const DROP_PAUSE: Duration = seconds(0.01);
const REPLICA_TIME: Duration = seconds(10.0);

/// A copy that a command is about to save and delete. It takes no calls meanwhile.
struct Doomed<H: Host> {
    id: BucketId,
    epoch: Epoch,
    reader: Option<H::Reader>,
    eraser: Option<H::Eraser>,
    pacer: Pacer,
    _holds: Box<dyn Any>,
}

pub struct Repairs<H: Host> {
    host: H,
    this: This<Self>,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    records: Rc<Records<H>>,
    replicas: Rc<Replicas<H>>,
    /// One for each connection, which is `None` while a request is working on it.
    doomed: RefCell<BTreeMap<Session, Option<Doomed<H>>>>,
    withheld: RefCell<BTreeMap<BucketId, Error>>,
}

fn page(chunk: Option<Chunk>, is_last: bool) -> RowsPage {
    RowsPage { rows: chunk.map(|chunk| (chunk.space, chunk.rows)), is_last }
}

impl<H: Host> Repairs<H> {
    pub fn new(
        context: &Rc<Context<H>>,
        role: &Rc<Role<H>>,
        records: &Rc<Records<H>>,
        replicas: &Rc<Replicas<H>>,
    ) -> Rc<Self> {
        This::make(|this| Self {
            host: context.host.clone(),
            this,
            context: context.clone(),
            role: role.clone(),
            records: records.clone(),
            replicas: replicas.clone(),
            doomed: RefCell::default(),
            withheld: RefCell::default(),
        })
    }

    pub fn end_session(&self, session: Session) {
        let doomed = self.doomed.borrow_mut().remove(&session);
        drop(doomed);
    }

    fn check_record(&self, id: BucketId, expected: Option<&Record>) -> Result {
        if self.host.record(id)?.as_ref() == expected && !self.host.is_pending(Some(id)) {
            return Ok(());
        }
        Err(Error::plain(format!("the record of bucket {id} has changed since the plan was made")))
    }

    /// The bucket takes no calls until the result is dropped.
    fn withhold(&self, id: BucketId) -> impl Drop + use<H> {
        let reason = "its copy here is being deleted".into();
        self.withheld
            .borrow_mut()
            .insert(id, Error::WrongBucket { bucket_id: id, reason, destination: None });
        self.records.withhold(Withholder::Repair, self.withheld.borrow().clone());
        let this = self.this.get();
        Finally(move || {
            this.withheld.borrow_mut().remove(&id);
            this.records.withhold(Withholder::Repair, this.withheld.borrow().clone());
        })
    }

    /// Keeps calls, recovery and the collector off a copy, until it is erased or the session ends.
    pub async fn set_aside(
        &self,
        session: Session,
        id: BucketId,
        expected: Option<Record>,
    ) -> Result {
        let earlier = self.doomed.borrow_mut().insert(session, None);
        drop(earlier);
        let epoch = self.role.await_authority().await?;
        self.host.check_spaces(&[])?;
        self.check_record(id, expected.as_ref())?;
        let _holds = Box::new((self.records.claim(&[id])?, self.withhold(id)));
        let (deadline, is_free) =
            (self.host.after(DROP_PATIENCE), || self.host.references(id).writes == 0);
        if !self.host.until(&self.context.changed, deadline, is_free).await {
            return Err(Error::timeout(format!("a write is using bucket {id}")));
        }
        let reader = Some(self.host.open_rows(&[id], None).await?);
        self.put_back(
            session,
            Doomed { id, epoch, reader, eraser: None, pacer: Pacer::default(), _holds },
        );
        Ok(())
    }

    fn take_out(&self, session: Session) -> Result<Doomed<H>> {
        let doomed = self.doomed.borrow_mut().get_mut(&session).and_then(Option::take);
        let doomed =
            doomed.ok_or_else(|| Error::plain("this connection has set no bucket aside"))?;
        self.role.check_authority(doomed.epoch).map(|()| doomed)
    }

    fn put_back(&self, session: Session, doomed: Doomed<H>) {
        let mut doomed = Some(doomed);
        // The session may have ended meanwhile.
        if let Some(place) = self.doomed.borrow_mut().get_mut(&session) {
            std::mem::swap(place, &mut doomed);
        }
    }

    /// The next rows of the copy that is set aside.
    pub async fn read(&self, session: Session) -> Result<RowsPage> {
        let mut doomed = self.take_out(session)?;
        let reader =
            doomed.reader.as_mut().ok_or_else(|| Error::plain("its rows have been read"))?;
        let chunk = self.host.read_rows(reader).await?;
        let is_last = chunk.is_none();
        doomed.reader.take_if(|_| is_last);
        self.put_back(session, doomed);
        Ok(page(chunk, is_last))
    }

    /// Deletes the record, and then at each call some rows. It returns those, since a job that
    /// takes no reference may have changed them after they were read.
    pub async fn erase(&self, session: Session) -> Result<RowsPage> {
        let mut doomed = self.take_out(session)?;
        if doomed.reader.is_some() {
            return Err(Error::plain("its rows have not been read to their end"));
        }
        let mut eraser = match doomed.eraser.take() {
            Some(eraser) => eraser,
            None => {
                self.drop_record(doomed.id).await?;
                self.host.log(Level::Warn, "repair: deleting the copy of bucket %s", &[&doomed.id]);
                self.host.open_eraser(doomed.id).await?
            }
        };
        self.replicas.pace(&doomed.pacer).await;
        self.role.check_authority(doomed.epoch)?;
        self.check_record(doomed.id, None)?;
        let (chunk, is_last) = self.records.write(self.host.erase_rows(&mut eraser)).await?;
        if !is_last {
            doomed.eraser = Some(eraser);
            self.put_back(session, doomed);
        }
        Ok(page(chunk, is_last))
    }

    /// Makes sure that this replicaset and its replicas own the bucket, with the rows that are
    /// here. A copy that is not served yet gets that generation.
    pub async fn keep(&self, id: BucketId, expected: Option<Record>, generation: u64) -> Result {
        let epoch = self.role.await_authority().await?;
        self.check_record(id, expected.as_ref())?;
        // A second command that has chosen the other copy holds a claim on this one.
        let _claim = self.records.claim(&[id])?;
        if !expected.as_ref().is_some_and(|record| record.status.is_readable()) {
            let mut changes = Vec::new();
            if expected.is_some() {
                changes = self.records.path(&[id], Status::Garbage, None)?;
                changes.push(Change::Delete { id });
            }
            let record = Record::new(Status::Active, generation);
            changes.extend([admission(id, None, generation), Change::Replace { id, record }]);
            self.records.change(epoch, changes).await?;
            self.host.log(Level::Warn, "repair: bucket %s is now 'active'", &[&id]);
        }
        self.replicas.await_replicas(self.host.after(REPLICA_TIME)).await
    }

    /// Deletes a bucket's record, and leaves its rows.
    pub async fn force_drop(&self, id: BucketId) -> Result {
        let _claim = self.records.claim(&[id])?;
        self.drop_record(id).await
    }

    /// Replicas accept that only step by step.
    async fn drop_record(&self, id: BucketId) -> Result {
        let Some(status) = self.records.status(id)? else { return Ok(()) };
        if !matches!(status, Status::Garbage | Status::Receiving) {
            self.host.commit(self.records.path(&[id], Status::Sent, None)?).await?;
            let deadline = self.host.after(DROP_PATIENCE);
            while self.is_read(id, deadline).await && self.host.now() < deadline {
                self.host.by(self.host.after(DROP_PAUSE), self.context.changed.next()).await;
            }
        }
        let mut changes = self.records.path(&[id], Status::Garbage, None)?;
        changes.push(Change::Delete { id });
        self.host.commit(changes).await
    }

    /// Whether a call is reading a sent bucket, here or on a replica that answers in time.
    async fn is_read(&self, id: BucketId, deadline: Instant) -> bool {
        let question = BucketTestGc { ids: vec![id], urgent: None };
        let answers = self.replicas.ask_in_use(question, deadline).await.unwrap_or_default();
        answers.iter().any(|answer| answer.is_read(id)) || self.host.references(id).reads > 0
    }
}
