//! The target's side of a switchover. It becomes master only on an offer that is still open, and a
//! question about the outcome closes the offer, so no late message can make a second master.

use std::cell::Cell;
use std::rc::Rc;

use crate::config::FailoverMode;
use crate::protocol::error::{Error, Result};
use crate::protocol::network::Session;
use crate::protocol::time::FOREVER;
use crate::protocol::wait::{Finally, Wait};
use crate::protocol::wire::Position;
use crate::storage::context::Context;
use crate::storage::host::{Candidacy, Replication, RoleControl};
use crate::storage::role::Role;

/// Each has the number that the old master gave its switchover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum OfferState {
    #[default]
    None,
    Open(Session, u64),
    Taking,
    Taken(u64),
}

pub struct Promotion<H: Replication + RoleControl> {
    host: H,
    context: Rc<Context<H>>,
    role: Rc<Role<H>>,
    offer: Cell<OfferState>,
}

impl<H: Replication + RoleControl> Promotion<H> {
    pub fn new(context: &Rc<Context<H>>, role: &Rc<Role<H>>) -> Rc<Self> {
        Rc::new(Self {
            host: context.host.clone(),
            context: context.clone(),
            role: role.clone(),
            offer: Cell::default(),
        })
    }

    /// Fails if this instance cannot succeed the master that has that number in vclocks.
    pub async fn consider_offer(
        &self,
        session: Session,
        number: u64,
        master: u32,
        has_elections: bool,
    ) -> Result<Position> {
        if self.is_appointed().await? == Some(false) {
            let text = "its cluster config does not make it the master";
            return Err(Error::plain(format!("{text}. {}", self.how_to_appoint())));
        }
        let obstacle = match self.host.candidacy() {
            _ if self.role.is_master() || self.role.is_being_handed_over_to() => "it is master too",
            _ if self.role.is_stopping() => "it is stopping",
            Candidacy::Voter => "it only votes",
            Candidacy::Off if has_elections => "it takes no part in the elections",
            Candidacy::Follower | Candidacy::Leader if !has_elections => {
                "it has elections on, and the master has not"
            }
            _ if !self.host.is_following(master) => "it does not replicate from the master",
            _ => {
                self.offer.set(OfferState::Open(session, number));
                return Ok(Position { vclock: self.host.vclock() });
            }
        };
        Err(Error::plain(obstacle))
    }

    pub async fn take_offer(&self, session: Session, number: u64) -> Result {
        if self.offer.get() != OfferState::Open(session, number) || self.role.is_stopping() {
            return Err(Error::plain("the switchover was called off"));
        }
        self.offer.set(OfferState::Taking);
        self.role.set_being_handed_over_to(true);
        let _end = Finally(|| {
            self.role.set_being_handed_over_to(false);
            self.offer.set(if self.role.is_master() {
                OfferState::Taken(number)
            } else {
                OfferState::None
            });
            self.context.changed.announce();
        });
        self.host.promote().await
    }

    /// Whether this instance has become master.
    pub async fn close_offer(&self, number: u64) -> bool {
        self.host
            .until(&self.context.changed, self.host.after(FOREVER), || {
                !self.role.is_being_handed_over_to()
            })
            .await;
        if let OfferState::Open(..) = self.offer.get() {
            self.offer.take();
        }
        self.role.is_master() || self.offer.get() == OfferState::Taken(number)
    }

    pub fn has_appointed_master(&self) -> bool {
        matches!(
            self.context.place().own().failover_mode,
            Some(FailoverMode::Off | FailoverMode::Manual)
        )
    }

    /// Whether a reload or a restart would make this instance writable, where a cluster config
    /// decides that.
    pub async fn is_appointed(&self) -> Result<Option<bool>> {
        if self.has_appointed_master() {
            self.host.is_appointed().await.map(Some)
        } else {
            Ok(None)
        }
    }

    pub fn how_to_appoint(&self) -> String {
        let edit = match self.context.place().own().failover_mode {
            Some(FailoverMode::Off) => "Move `database.mode: rw` to the target",
            _ => "Name the target as `leader`",
        };
        format!("{edit} in each instance's file, do not reload yet, and switch over again")
    }
}
