//! The shipped views, under a scan that reads every row in pages, with pauses between them.

use std::rc::Rc;

use futures_util::future::join_all;
use vshard::config::ReplicasetId;
use vshard::protocol::error::Result;
use vshard::protocol::time::Instant;
use vshard::protocol::wire::Ticket;
use vshard::router::map::RunError;
use vshard::router::view::{Part, Reader, Scan};
use vshard::router::{Cluster, Failed, Mode};
use vshard::routing::retry::Failure;

use crate::network::Socket;
use crate::process::{Process, Storage};
use crate::router::{CALL_TIMEOUT, failure_of};
use crate::scheduler::Time;
use crate::tables::Row;

/// A page has the rows whose keys leave its number when divided by this.
const PAGES: u32 = 3;

/// What a router keeps of a view: each replicaset's ticket.
pub type View = Vec<(ReplicasetId, Ticket)>;

/// As lua/vshard/storage/call/view.lua serves it. It yields between two parts of the rows.
async fn serve(storage: Rc<Storage>, ticket: Ticket, page: u32) -> Result<Vec<Row>> {
    let (views, mut rows) = (&storage.views, Vec::new());
    let run = loop {
        match views.begin(ticket.clone())? {
            Some(run) => break run,
            None => views.prepare().await?,
        }
    };
    for half in 0..2 {
        let hidden = views.hidden(run, 0);
        let is_wanted = |row: &&Row| {
            row.key % (2 * PAGES) == half * PAGES + page && !hidden.contains(&row.bucket)
        };
        storage.host.look(|tables| rows.extend(tables.rows.values().filter(is_wanted)));
        storage.host.think().await;
    }
    views.end(run, page + 1 < PAGES).map(|()| rows)
}

struct Page<'a> {
    router: &'a Process,
    number: u32,
    needs_master: bool,
    deadline: Time,
    /// For a later page.
    ticket: Ticket,
}

impl Page<'_> {
    fn scan(&self, mode: Mode) -> Scan<'_, Process> {
        Scan::new(self.router, mode, Instant::at(self.deadline))
    }

    async fn ask(&self, link: &Socket, ticket: Ticket) -> std::result::Result<Vec<Row>, Failed> {
        let (ticket, number) = (Ticket { needs_master: self.needs_master, ..ticket }, self.number);
        let answer = link.call(async move |storage, _| serve(storage, ticket, number).await);
        match self.router.by(self.deadline, answer).await {
            Some(answer) => answer.map_err(|error| Failed { failure: failure_of(&error), error }),
            None => Err(Failed { failure: Failure::TimedOut, error: self.router.reply_timeout() }),
        }
    }

    /// Under the router's last view, with no listing.
    async fn share(&self, view: View, mode: Mode) -> Option<(View, Vec<Row>)> {
        let ask = async |(replicaset, ticket): &(_, Ticket)| {
            let peer = self
                .router
                .link(replicaset, mode, &mut vec![], Instant::at(self.deadline))
                .await
                .ok()?;
            let ticket = Ticket { is_shared: true, buckets: None, ..ticket.clone() };
            self.ask(&peer.link, ticket).await.ok()
        };
        let parts: Option<Vec<_>> = join_all(view.iter().map(ask)).await.into_iter().collect();
        Some((view, parts?.concat()))
    }
}

impl Reader<Socket> for Page<'_> {
    type Results = (View, Vec<Row>);

    async fn begin(&self, parts: &[Part<Socket>]) -> std::result::Result<Self::Results, RunError> {
        let ticket = |Part { buckets, .. }: &Part<_>| Ticket {
            name: buckets.name(),
            buckets: Some(buckets.clone()),
            ..Ticket::default()
        };
        let answers = join_all(parts.iter().map(|part| self.ask(&part.peer.link, ticket(part))));
        let mut rows = Vec::new();
        for (index, answer) in answers.await.into_iter().enumerate() {
            rows.extend(answer.map_err(|cause| RunError { target: Some(index), cause })?);
        }
        Ok((parts.iter().map(|part| (part.replicaset.clone(), ticket(part))).collect(), rows))
    }

    async fn resume(&self, link: &Socket) -> std::result::Result<Self::Results, Failed> {
        Ok((View::new(), self.ask(link, self.ticket.clone()).await?))
    }
}

impl Process {
    /// Returns `None` if it fails.
    pub async fn scan_in_view(&self, needs_master: bool) -> Option<()> {
        let (world, mode) = (&self.world, Mode { is_write: needs_master, ..Mode::default() });
        let page = |number, ticket| Page {
            router: self,
            number,
            needs_master,
            deadline: self.after(CALL_TIMEOUT),
            ticket,
        };
        let (began_at, replicasets) = (self.now(), self.replicasets().ok()?);
        let (first, last) = (page(0, Ticket::default()), self.view.borrow().clone());
        let is_usable = last.iter().map(|(id, _)| id).eq(&replicasets);
        let shared = if is_usable { first.share(last, mode).await } else { None };
        let (view, mut rows) = match shared.inspect(|_| world.count("scans under a shared view")) {
            Some(results) => results,
            None => first.scan(mode).begin(&replicasets, &first).await.ok()?,
        };
        self.view.replace(view.clone());
        for number in 1..PAGES {
            self.sleep(world.up_to(if world.chance(30) { 0.3 } else { 0.01 })).await;
            for (replicaset, ticket) in &view {
                let page = page(number, ticket.clone());
                rows.extend(page.scan(mode).resume(replicaset, &page).await.ok()?.1);
            }
        }
        world.check_map(&rows, None);
        if needs_master {
            world.check_scan_is_fresh(&rows, began_at);
        }
        world.count("scans under a view");
        Some(())
    }
}
