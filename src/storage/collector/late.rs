//! Late writes: what code that takes no reference does to a bucket after the cut of its transfer.
//! Refusing them would end the application's fibers, and they cannot follow the seal. So their
//! rows are saved before the collector deletes them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::{Record, Status};
use crate::config::ReplicasetId;
use crate::iproto::scan;
use crate::protocol::error::{Code, Origin, Result};
use crate::protocol::network::{Level, Link};
use crate::protocol::peers::Peers;
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{FindRows, Index, Rows};
use crate::storage::context::place::Place;
use crate::storage::host::{
    Chunk, Key, Keys, LateRows, Logged, RecordStore, RowWriter, Scales, WriteLog,
};
use crate::storage::journal::keys::{Backlog, Finding, Search};
use crate::storage::journal::mirror::Mirror;
use crate::storage::journal::{Follower, Journal, await_visible};

/// A new owner must be within reach so soon.
const OWNER_TIME: Duration = seconds(1.0);
/// It then gets this long to say which of the deleted keys it has. Vinyl may read each from disk.
const ANSWER_TIME: Duration = seconds(10.0);
/// It is asked once so many keys have come together, and at the end of the collector's step.
const KEYS_TO_ASK: usize = 2000;
/// How many of the log's newest files each search for a cut reads.
const SEARCHED_FILES: [usize; 3] = [1, 4, usize::MAX];

/// Buckets whose rows are known to be on their new owners up to the same position of the log.
struct Watch<H: RecordStore + RowWriter + Scales + WriteLog> {
    owners: BTreeMap<BucketId, ReplicasetId>,
    follower: Follower<H>,
    mirror: Mirror,
    /// The rows that have been saved and not collected yet, by their primary keys.
    saved: BTreeMap<(Index, Key), BucketId>,
}

/// Keys that were written here after the cuts of some buckets, and that have no row in those. Most
/// are other buckets'. One that the owner has in one of those was deleted late.
type Absent = BTreeMap<Index, Vec<Key>>;

/// What `save_whole` has found.
pub struct Saved {
    /// Those that have rows.
    pub buckets: BTreeSet<BucketId>,
    mirror: Mirror,
}

pub struct LateWrites<H: RecordStore + RowWriter + Scales + WriteLog> {
    host: H,
    journal: Rc<Journal<H>>,
    watches: RefCell<Vec<Rc<RefCell<Watch<H>>>>>,
    /// Garbage of transfers to here that were given up. It never was this replicaset's. Buckets
    /// that were leaving in a backup are here too.
    never_owned: RefCell<BTreeSet<BucketId>>,
    /// What the collector has deleted since the last look at the log.
    erased: RefCell<Vec<Chunk>>,
    /// By the owner and the buckets. A bucket with a later cut may have any of these keys rightly.
    absent: RefCell<BTreeMap<(ReplicasetId, Vec<BucketId>), Absent>>,
    /// The primary keys of the rows that were found and saved since the owners were last asked.
    present: RefCell<BTreeSet<(Index, Key)>>,
    found_count: Cell<usize>,
    has_saved: Cell<bool>,
}

impl<H: RecordStore + RowWriter + Scales + WriteLog> LateWrites<H> {
    pub fn new(host: H, journal: &Rc<Journal<H>>) -> Rc<Self> {
        Rc::new(Self {
            host,
            journal: journal.clone(),
            watches: RefCell::default(),
            never_owned: RefCell::default(),
            erased: RefCell::default(),
            absent: RefCell::default(),
            present: RefCell::default(),
            found_count: Cell::default(),
            has_saved: Cell::default(),
        })
    }

    /// Whether there has been a late write since this instance started.
    pub fn has_saved(&self) -> bool {
        self.has_saved.get()
    }

    /// Grows when a late row is found that has not been deleted yet.
    pub fn found_count(&self) -> usize {
        self.found_count.get()
    }

    /// What the follower and the mirror find from now on is late for these buckets.
    pub fn watch(
        &self,
        ids: &[BucketId],
        owner: &ReplicasetId,
        follower: Follower<H>,
        mirror: Mirror,
    ) {
        let owners = ids.iter().map(|&id| (id, owner.clone())).collect();
        let watch = Watch { owners, follower, mirror, saved: BTreeMap::new() };
        self.watches.borrow_mut().push(Rc::new(RefCell::new(watch)));
    }

    pub fn note_change(&self, id: BucketId, old: Option<Status>, new: Option<Status>) {
        if (old, new) == (Some(Status::Receiving), Some(Status::Garbage)) {
            self.never_owned.borrow_mut().insert(id);
        } else if !matches!(new, Some(Status::Sent | Status::Garbage)) {
            self.never_owned.borrow_mut().remove(&id);
            self.release(id);
        }
    }

    /// The data is from a backup. It has no log to show the cuts, and rows that are merely old
    /// must not be taken for late ones.
    pub fn note_restore(&self) {
        let is_leaving = |it| matches!(it, Status::Sending | Status::Sent | Status::Garbage);
        let ids = self.host.list_by(is_leaving, usize::MAX).unwrap_or_default();
        self.never_owned.borrow_mut().extend(ids);
    }

    /// The bucket has no rows left. One that is added later stays.
    pub fn release(&self, id: BucketId) {
        self.watches.borrow_mut().retain(|watch| {
            watch.borrow_mut().owners.remove(&id);
            watch.borrow_mut().saved.retain(|_, bucket| *bucket != id);
            !watch.borrow().owners.is_empty()
        });
    }

    /// Whoever collects next finds the cuts in the log.
    pub fn forget(&self) {
        drop((self.watches.take(), self.erased.take(), self.absent.take(), self.present.take()));
    }

    fn covers(&self, id: BucketId) -> bool {
        self.never_owned.borrow().contains(&id)
            || self.watches.borrow().iter().any(|watch| watch.borrow().owners.contains_key(&id))
    }

    fn has_left(&self, id: BucketId) -> bool {
        // In doubt its late writes are looked for.
        let is_given_up = |it: Record| matches!(it.status, Status::Sent | Status::Garbage);
        self.host.record(id).map_or(true, |record| record.is_some_and(is_given_up))
    }

    /// Saves the late writes so far, to these buckets and to any others that have left. The rows
    /// of these may then be deleted, if `check` follows each transaction.
    pub async fn begin(&self, place: &Place, ids: &[BucketId]) -> Result {
        self.watches.borrow_mut().retain(|w| w.borrow().follower.backlog.borrow().check().is_ok());
        let unknown: Vec<_> = ids.iter().copied().filter(|&id| !self.covers(id)).collect();
        if !unknown.is_empty() {
            self.adopt(place, &unknown).await?;
        }
        for watch in self.due() {
            let ids: Vec<_> = watch.borrow().owners.keys().copied().collect();
            let now = Mirror::read(&self.host, &ids).await?;
            let watch = watch.borrow();
            watch.follower.backlog.borrow_mut().extend(watch.mirror.changes(&now, &ids));
        }
        self.check(None).await
    }

    fn due(&self) -> Vec<Rc<RefCell<Watch<H>>>> {
        let mut watches = self.watches.borrow().clone();
        watches.retain(|watch| watch.borrow().owners.keys().any(|&id| self.has_left(id)));
        watches
    }

    /// Saves the rows that the log has named since the last call. `erased` has just been deleted,
    /// and a write may have come between that call and the deletion.
    pub async fn check(&self, erased: Option<Chunk>) -> Result {
        self.erased.borrow_mut().extend(erased);
        let watches = self.due();
        for watch in &watches {
            let reader = watch.borrow().follower.clone();
            reader.catch_up().await;
        }
        // Taken at one moment, so that afterwards one watch can stand for all.
        let backlogs: Vec<_> =
            watches.iter().map(|w| w.borrow().follower.backlog.clone()).collect();
        backlogs.iter().try_for_each(|backlog| backlog.borrow().check())?;
        let mut taken: Vec<_> = backlogs.iter().flat_map(|it| it.borrow_mut().take()).collect();
        // What users' triggers do when the collector deletes a row is no write of the application.
        taken.iter_mut().for_each(|changed| changed.retain(|keys| !keys.is_side_effect));
        let result = self.save_all_changed(&watches, &taken).await;
        if result.is_err() {
            backlogs
                .iter()
                .zip(taken)
                .for_each(|(backlog, keys)| backlog.borrow_mut().extend(keys));
            return result;
        }
        self.erased.take();
        self.merge(&watches);
        let waiting = |absent: &Absent| absent.values().map(Vec::len).sum::<usize>();
        if self.absent.borrow().values().map(waiting).sum::<usize>() >= KEYS_TO_ASK {
            self.ask_owners().await?;
        }
        Ok(())
    }

    fn merge(&self, watches: &[Rc<RefCell<Watch<H>>>]) {
        let mut all = self.watches.borrow_mut();
        let mut listed = watches.to_vec();
        listed.retain(|watch| all.iter().any(|other| Rc::ptr_eq(watch, other)));
        let Some((first, rest)) = listed.split_first() else { return };
        for watch in rest {
            all.retain(|other| !Rc::ptr_eq(watch, other));
            let (mut first, mut watch) = (first.borrow_mut(), watch.borrow_mut());
            first.owners.append(&mut watch.owners);
            first.saved.append(&mut watch.saved);
            first.mirror.merge(std::mem::take(&mut watch.mirror));
        }
    }

    async fn save_all_changed(
        &self,
        watches: &[Rc<RefCell<Watch<H>>>],
        taken: &[Vec<Rc<Keys>>],
    ) -> Result {
        if taken.iter().any(|changed| !changed.is_empty()) {
            await_visible(&self.host).await?;
        }
        for (watch, changed) in watches.iter().zip(taken) {
            // A key cannot be looked up once its index has been dropped or altered.
            if let Err(error) = self.save_changed(watch, changed).await {
                self.save_regardless(watch, &self.host.describe(&error)).await?;
            }
        }
        Ok(())
    }

    async fn save_changed(&self, watch: &RefCell<Watch<H>>, changed: &[Rc<Keys>]) -> Result {
        let gone = self.save_erased(watch, changed).await?;
        self.find_deleted_since(watch, changed).await?;
        self.save_present(watch, changed, &gone).await
    }

    /// Saves all the rows of a watch, and those that have just been deleted.
    async fn save_regardless(&self, watch: &RefCell<Watch<H>>, cause: &str) -> Result {
        let ids: Vec<_> = watch.borrow().owners.keys().copied().collect();
        let format = "all rows of %s buckets are saved, since any may be late: %s";
        self.host.log(Level::Warn, format, &[&ids.len(), &cause]);
        let erased = self.erased.borrow().clone().into_iter().filter(|it| ids.contains(&it.bucket));
        self.save(erased.map(|it| LateRows::changed(&it.space, it.bucket, it.rows)).collect())
            .await?;
        let mirror = self.save_whole(&ids).await?.mirror;
        let mut watch = watch.borrow_mut();
        (watch.mirror, watch.saved) = (mirror, BTreeMap::new());
        Ok(())
    }

    /// Saves the changed rows among those that have just been deleted. Returns their keys.
    async fn save_erased(
        &self,
        watch: &RefCell<Watch<H>>,
        changed: &[Rc<Keys>],
    ) -> Result<BTreeSet<(Index, Key)>> {
        let (mut late, mut gone) = (Vec::new(), BTreeSet::new());
        let is_due = |Chunk { space, bucket, .. }: &&Chunk| {
            let (watch, is_named) =
                (watch.borrow(), changed.iter().any(|it| it.index.space == *space));
            watch.owners.contains_key(bucket)
                && (is_named || !watch.saved.is_empty() || watch.mirror.covers(space))
        };
        let erased: Vec<_> = self.erased.borrow().iter().filter(is_due).cloned().collect();
        for Chunk { space, bucket, rows, .. } in &erased {
            let index = Index::primary(space);
            let lists = changed.iter().filter(|list| list.index == index && !list.is_delete);
            let named: Vec<_> = lists.flat_map(|list| &list.keys).collect();
            let mut are_named = BTreeSet::new();
            if !named.is_empty() {
                let keys = Rows::from(Vec::from_iter(named.iter().copied().flatten().copied()));
                for (key, row) in self.host.match_deleted(space, &keys, rows).await? {
                    gone.insert((index.clone(), named[key].clone()));
                    are_named.insert(row);
                }
            }
            let (mut watch, keys) = (watch.borrow_mut(), self.host.keys_of(space, rows)?);
            for (position, (key, row)) in keys.into_iter().zip(scan::values(rows)).enumerate() {
                let is_late =
                    are_named.contains(&position) || watch.mirror.differs(space, &key, row);
                watch.mirror.forget(space, [&*key]);
                watch.saved.remove(&(index.clone(), key.clone()));
                if is_late {
                    late.push(LateRows::changed(space, *bucket, row.to_vec().into()));
                    gone.insert((index.clone(), key));
                }
            }
        }
        self.save(late).await.map(|()| gone)
    }

    /// A saved row may since have been deleted by a secondary key that it does not have on its new
    /// owner. So the owner is asked by the primary key.
    async fn find_deleted_since(&self, watch: &RefCell<Watch<H>>, changed: &[Rc<Keys>]) -> Result {
        let secondary = changed.iter().filter(|list| list.index.name.is_some());
        let spaces: BTreeSet<_> = secondary.map(|list| &list.index.space).collect();
        let saved_in = |space: &String| {
            let watch = watch.borrow();
            let keys = watch.saved.keys().filter(|(index, _)| index.space == *space);
            Rc::new(Keys::of(Index::primary(space), keys.map(|(_, key)| key.clone()).collect()))
        };
        let lists: Vec<_> = spaces.into_iter().map(saved_in).collect();
        let owners = watch.borrow().owners.clone();
        let ids: Vec<_> = owners.keys().copied().collect();
        let mut search = Search::new(&self.host, &ids, &lists);
        while let Some((index, findings)) = search.glance(&self.host).await? {
            let absent = findings.into_iter().filter(|finding| finding.row.is_none());
            let absent: Vec<_> = absent.map(|finding| finding.key).collect();
            for key in &absent {
                watch.borrow_mut().saved.remove(&(index.clone(), key.clone()));
            }
            self.note_absent(&owners, &index, &absent);
        }
        Ok(())
    }

    /// Saves the changed rows that are still here, and notes the keys that have none.
    async fn save_present(
        &self,
        watch: &RefCell<Watch<H>>,
        changed: &[Rc<Keys>],
        gone: &BTreeSet<(Index, Key)>,
    ) -> Result {
        let owners = watch.borrow().owners.clone();
        let ids: Vec<_> = owners.keys().copied().collect();
        let mut search = Search::new(&self.host, &ids, changed);
        // A row that is rolled back later is saved for nothing, which harms nobody.
        while let Some((index, findings)) = search.glance(&self.host).await? {
            let (mut late, mut absent, space) = (Vec::new(), Vec::new(), &index.space);
            watch.borrow_mut().mirror.forget(space, findings.iter().map(|finding| &*finding.key));
            for Finding { key, row } in findings {
                // A secondary key may have passed from a deleted row to the one that has it now.
                let may_be_deleted = row.is_none() || index.name.is_some();
                late.extend(row.map(|found| LateRows::changed(space, found.bucket, found.row)));
                if may_be_deleted && !gone.contains(&(index.clone(), key.clone())) {
                    absent.push(key);
                }
            }
            self.save(late.clone()).await?;
            for LateRows { bucket, rows, .. } in &late {
                watch.borrow_mut().mirror.note(&self.host, space, *bucket, rows)?;
                for key in self.host.keys_of(space, rows)? {
                    watch.borrow_mut().saved.insert((Index::primary(space), key.clone()), *bucket);
                    self.present.borrow_mut().insert((Index::primary(space), key));
                }
            }
            self.found_count.update(|count| count + late.len());
            self.note_absent(&owners, &index, &absent);
        }
        Ok(())
    }

    fn note_absent(&self, owners: &BTreeMap<BucketId, ReplicasetId>, index: &Index, keys: &[Key]) {
        let mut all = self.absent.borrow_mut();
        for owner in owners.values().filter(|_| !keys.is_empty()).collect::<BTreeSet<_>>() {
            let ids = owners.iter().filter(|(_, its)| *its == owner).map(|(&id, _)| id).collect();
            let absent = all.entry((owner.clone(), ids)).or_default();
            absent.entry(index.clone()).or_default().extend_from_slice(keys);
        }
    }

    async fn save(&self, late: Vec<LateRows>) -> Result {
        self.has_saved.update(|has_saved| has_saved || !late.is_empty());
        if late.is_empty() { Ok(()) } else { self.host.save_late_rows(late).await }
    }

    /// Saves the owners' rows that were deleted here after the cut. Such a row is not lost, so an
    /// owner that does not answer holds nothing up.
    pub async fn ask_owners(&self) -> Result {
        let present = self.present.take();
        for ((owner, ids), absent) in self.absent.take() {
            match self.ask_owner(&owner, &ids, absent, &present).await {
                Ok(late) => self.save(late).await?,
                // It does not know the question.
                Err(e) if e.origin() == Origin::Raised && e.code() == Code::Plain => {}
                Err(error) => {
                    let format = "replicaset %s could not be asked about late deletions: %s";
                    self.host.log(Level::Warn, format, &[&owner, &self.host.describe(&error)]);
                }
            }
        }
        Ok(())
    }

    async fn ask_owner(
        &self,
        owner: &ReplicasetId,
        ids: &[BucketId],
        absent: Absent,
        present: &BTreeSet<(Index, Key)>,
    ) -> Result<Vec<LateRows>> {
        let (host, mut late) = (&self.host, Vec::new());
        let link = host.link(owner, None, host.after(OWNER_TIME)).await?;
        for (index, keys) in absent.into_iter().filter(|_| link.is_ours()) {
            for keys in keys.chunks(KEYS_TO_ASK) {
                let (ids, keys) = (ids.to_vec(), Rows::from(keys.concat()));
                let question = FindRows { index: index.clone(), ids, keys };
                for found in host.ask(&link, host.after(ANSWER_TIME), question).await? {
                    // A row that has only lost a secondary key has been saved as it is now.
                    let is_present = |key| present.contains(&(Index::primary(&index.space), key));
                    if index.name.is_none()
                        || !host.keys_of(&index.space, &found.row)?.into_iter().any(is_present)
                    {
                        late.push(LateRows::deleted(&index.space, found.bucket, found.row));
                    }
                }
            }
        }
        Ok(late)
    }

    /// Watches buckets that another master sent, or this one before it restarted.
    async fn adopt(&self, place: &Place, ids: &[BucketId]) -> Result {
        let mut followers = BTreeMap::new();
        for &id in ids {
            let destination = self.host.record(id)?.and_then(|record| record.destination);
            let owner = destination.map(|to| place.find(to.as_str()).cloned().unwrap_or(to));
            let follower = self.journal.follow().await?;
            // With no destination, an operator has dropped it.
            match owner {
                Some(owner) if self.host.size(&[id], 0).await? != [0] => {
                    followers.insert(id, (owner, follower));
                }
                Some(owner) => self.watch(&[id], &owner, follower, Mirror::new(&self.host)),
                None => _ = self.never_owned.borrow_mut().insert(id),
            }
        }
        for files in SEARCHED_FILES {
            let wanted = followers.keys().copied().collect();
            // A log that cannot be read proves nothing, and then every row is saved.
            for (id, past) in self.search(&wanted, files).await.unwrap_or_default() {
                let (owner, follower) = followers.remove(&id).expect("it was wanted");
                match past.map(|mut backlog| backlog.take()) {
                    None => _ = self.never_owned.borrow_mut().insert(id),
                    Some(Ok(keys)) => {
                        follower.backlog.borrow_mut().extend(keys);
                        self.watch(&[id], &owner, follower, Mirror::new(&self.host));
                    }
                    Some(Err(_)) => _ = followers.insert(id, (owner, follower)),
                }
            }
        }
        for (id, (owner, follower)) in followers {
            let format = "all rows of bucket %s are saved: the log does not tell which are late";
            self.host.log(Level::Warn, format, &[&id]);
            let mirror = self.save_whole(&[id]).await?.mirror;
            self.watch(&[id], &owner, follower, mirror);
        }
        Ok(())
    }

    /// Saves every row that the buckets have here.
    pub async fn save_whole(&self, ids: &[BucketId]) -> Result<Saved> {
        let host = &self.host;
        let mut saved = Saved { buckets: BTreeSet::new(), mirror: Mirror::new(host) };
        let mut reader = host.open_rows(ids, None).await?;
        while let Some(Chunk { space, bucket, rows, .. }) = host.read_rows(&mut reader).await? {
            saved.mirror.note(host, &space, bucket, &rows)?;
            saved.buckets.insert(bucket);
            self.save(vec![LateRows::changed(&space, bucket, rows)]).await?;
        }
        Ok(saved)
    }

    /// For each bucket whose last transfer began in the newest files of the log: the keys written
    /// since it became `sending`, which is before its cut, or `None` if it was arriving.
    async fn search(
        &self,
        ids: &BTreeSet<BucketId>,
        files: usize,
    ) -> Result<BTreeMap<BucketId, Option<Backlog>>> {
        let (mut found, mut collected) = (BTreeMap::new(), BTreeSet::new());
        let log = if ids.is_empty() { None } else { self.host.open_old_log(files)? };
        let Some(mut log) = log else { return Ok(found) };
        let goal = self.host.log_position();
        loop {
            let (position, entries) = self.host.read_log(&mut log)?;
            for entry in &entries {
                match *entry {
                    Logged::Record { id, status } if ids.contains(&id) => match status {
                        Status::Sending => {
                            found.insert(id, Some(Backlog::new(H::MOST_CHANGED_KEYS)));
                            collected.remove(&id);
                        }
                        Status::Receiving => _ = found.insert(id, None),
                        Status::Garbage => _ = collected.insert(id),
                        _ => {}
                    },
                    _ => {
                        // The collector's own deletions cannot be told from others any more.
                        let is_delete = matches!(entry, Logged::Keys(list) if list.is_delete);
                        let due = found
                            .iter_mut()
                            .filter(|(id, _)| !is_delete || !collected.contains(id));
                        due.flat_map(|(_, backlog)| backlog).for_each(|backlog| backlog.add(entry));
                    }
                }
            }
            if position >= goal {
                return Ok(found);
            }
            self.host.sleep(Duration::ZERO).await;
        }
    }
}
