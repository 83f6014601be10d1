//! The target's side of a switchover. It becomes master only on an offer that is still open, and a
//! question about the outcome closes the offer, so no late message can make a second master.

use std::cell::Cell;

use crate::storage::host::{Candidacy, FOREVER, Host, Session};
use crate::storage::wait::{Finally, Wait};
use crate::storage::wire::Position;
use crate::storage::{Error, Result, Storage};

/// Each has the number that the old master gave its switchover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offer {
    #[default]
    None,
    Open(Session, u64),
    Taking,
    Taken(u64),
}

impl<H: Host> Storage<H> {
    fn offer(&self) -> &Cell<Offer> {
        &self.role.offer
    }

    /// It is being made master by one that has waited for it to have everything.
    pub(super) fn is_being_handed_over_to(&self) -> bool {
        self.offer().get() == Offer::Taking
    }

    /// Fails if this instance cannot succeed the master that has that number in vclocks.
    pub(in crate::storage) async fn consider_offer(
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
            _ if self.is_master() || self.is_being_handed_over_to() => "it is master too",
            Candidacy::Voter => "it only votes",
            Candidacy::Off if has_elections => "it takes no part in the elections",
            Candidacy::Follower | Candidacy::Leader if !has_elections => {
                "it has elections on, and the master has not"
            }
            _ if !self.host.is_following(master) => "it does not replicate from the master",
            _ => {
                self.offer().set(Offer::Open(session, number));
                return Ok(Position { vclock: self.host.vclock() });
            }
        };
        Err(Error::plain(obstacle))
    }

    pub(in crate::storage) async fn take_offer(&self, session: Session, number: u64) -> Result {
        if self.offer().get() != Offer::Open(session, number) {
            return Err(Error::plain("the switchover was called off"));
        }
        self.offer().set(Offer::Taking);
        let _end = Finally(|| {
            self.offer().set(if self.is_master() { Offer::Taken(number) } else { Offer::None });
            self.changed.announce();
        });
        self.host.promote().await
    }

    /// Whether this instance has become master.
    pub(in crate::storage) async fn close_offer(&self, number: u64) -> bool {
        self.host
            .until(&self.changed, self.host.after(FOREVER), || !self.is_being_handed_over_to())
            .await;
        if let Offer::Open(..) = self.offer().get() {
            self.offer().take();
        }
        self.is_master() || self.offer().get() == Offer::Taken(number)
    }
}
