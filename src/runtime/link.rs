//! A connection for users' calls. The host drives it from its own thread, so that a call never
//! waits for another thread: no method here blocks.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};

use super::mailbox::Opened;
use super::socket::Socket;
use crate::iproto::pipeline::{Overload, Pipeline, Slot};
use crate::iproto::reply::{Inbox, Reply};
use crate::iproto::request::Request;
use crate::iproto::{key, kind, scan};
use crate::limits;

/// Requests are written once this many wait, without waiting for the end of the host's turn,
/// so that the storage works on them while the router prepares the next.
const EARLY_FLUSH_REQUESTS: u32 = 64;
const EARLY_FLUSH_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Progress {
    Done = 0,
    /// Wait until the descriptor is ready, and try again.
    Blocked = 1,
    /// See [`Link::failure`].
    Broken = 2,
}

pub enum Delivery<'a> {
    Results(Slot, Reply<'a>),
    Push(Slot, Reply<'a>),
    Error(Slot, Reply<'a>),
    /// A reply nested too deeply to decode. The connection is still good.
    TooDeep(Slot),
    /// The server is stopping: it will answer what it has, and should get nothing more.
    Shutdown,
    /// A reply that no one waits for any more.
    Dropped,
    /// No whole reply is left.
    Nothing,
    /// See [`Link::failure`].
    Broken,
}

pub struct Link {
    /// Requests may be queued before it arrives.
    socket: Option<Socket>,
    pipeline: Pipeline,
    inbox: Inbox,
    unflushed_requests: u32,
    unflushed_bytes: usize,
    /// Replies in the last read. Their callers are about to call again.
    delivered: u32,
    is_blocked: bool,
    schema_version: u64,
    failure: Option<String>,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            socket: None,
            pipeline: Pipeline::default(),
            inbox: Inbox::new(limits::MESSAGE_BYTES),
            unflushed_requests: 0,
            unflushed_bytes: 0,
            delivered: 0,
            is_blocked: true,
            schema_version: 0,
            failure: None,
        }
    }
}

impl Link {
    /// A host that always reads its sockets should ask to hear of a shutdown. One that does not
    /// would keep the server waiting.
    pub fn attach(&mut self, opened: Opened, hears_shutdown: bool) -> RawFd {
        if !opened.takes_tuples {
            self.pipeline.flatten_tuples();
        }
        if opened.has_watchers
            && hears_shutdown
            && let Ok(slot) = self.pipeline.enqueue(Request::Watch { key: "box.shutdown" })
        {
            self.pipeline.release(slot);
        }
        self.socket.insert(opened.socket).as_raw_fd()
    }

    /// Queues a request. The host must call [`Self::flush`] later if [`Self::needs_flush`].
    #[inline]
    pub fn send(&mut self, request: Request) -> Result<Slot, Overload> {
        let slot = self.pipeline.enqueue(request)?;
        self.unflushed_requests += 1;
        self.unflushed_bytes += request.payload_size();
        // A request on an idle connection has nothing to be batched with, unless several
        // callers have just been answered.
        let is_due = self.pipeline.in_flight() == 1 && self.delivered <= 1
            || self.unflushed_requests >= EARLY_FLUSH_REQUESTS
            || self.unflushed_bytes >= EARLY_FLUSH_BYTES;
        if is_due && !self.is_blocked {
            self.flush();
        }
        Ok(slot)
    }

    pub fn needs_flush(&self) -> bool {
        self.unflushed_requests > 0
    }

    pub fn flush(&mut self) -> Progress {
        self.is_blocked = true;
        let Some(socket) = &self.socket else { return Progress::Blocked };
        while self.failure.is_none() {
            let bytes = self.pipeline.unwritten();
            if bytes.is_empty() {
                (self.unflushed_requests, self.unflushed_bytes, self.is_blocked) = (0, 0, false);
                return Progress::Done;
            }
            match socket.write(bytes) {
                Ok(length) => self.pipeline.wrote(length),
                Err(error) => return self.stumble(&error),
            }
        }
        Progress::Broken
    }

    /// Reads once. Replies taken before are no longer valid.
    pub fn fill(&mut self) -> Progress {
        let Some(socket) = &self.socket else { return Progress::Blocked };
        self.delivered = 0;
        match self.inbox.fill(|spare| socket.read(spare)) {
            Ok(_) => Progress::Done,
            Err(error) => self.stumble(&error),
        }
    }

    fn stumble(&mut self, error: &io::Error) -> Progress {
        if error.kind() == ErrorKind::WouldBlock {
            return Progress::Blocked;
        }
        self.failure.get_or_insert_with(|| format!("lost the connection: {error}"));
        Progress::Broken
    }

    /// The next reply. Its slot is free again, unless it is a push.
    #[inline]
    pub fn deliver(&mut self) -> Delivery<'_> {
        let reply = match self.inbox.take() {
            Ok(Some(reply)) => reply,
            Ok(None) => return Delivery::Nothing,
            Err(error) => {
                self.failure = Some(error.to_string());
                return Delivery::Broken;
            }
        };
        if reply.kind == kind::EVENT {
            let is_stopping = reply.field(key::EVENT_DATA) == Some(&[0xc3]);
            if !is_stopping
                && let Ok(slot) = self.pipeline.enqueue(Request::Watch { key: "box.shutdown" })
            {
                // The next event is sent only after this one is acknowledged.
                self.pipeline.release(slot);
                self.unflushed_requests += 1;
            }
            return if is_stopping { Delivery::Shutdown } else { Delivery::Dropped };
        }
        self.schema_version = reply.schema_version;
        let Some(slot) = self.pipeline.find(reply.sync) else { return Delivery::Dropped };
        self.delivered = self.delivered.saturating_add(1);
        let is_shallow = scan::is_shallow(reply.body);
        if reply.kind == kind::PUSH && is_shallow {
            return Delivery::Push(slot, reply);
        }
        self.pipeline.release(slot);
        match reply.error_code() {
            _ if !is_shallow => Delivery::TooDeep(slot),
            Some(_) => Delivery::Error(slot, reply),
            None => Delivery::Results(slot, reply),
        }
    }

    pub fn pipeline(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }

    /// The server's, as of its last reply. 0 if there has been none.
    pub fn schema_version(&self) -> u64 {
        self.schema_version
    }

    /// Why the link broke, to follow the instance's name in a sentence.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Stops all traffic and wakes whoever waits on the descriptor.
    pub fn shut_down(&mut self, reason: &str) {
        self.failure.get_or_insert_with(|| reason.to_owned());
        self.socket.iter().for_each(Socket::shut_down);
    }

    /// Gives back the descriptor and the buffers. No one may be waiting on the descriptor.
    pub fn close(&mut self) {
        *self = Self { failure: self.failure.take(), ..Self::default() };
    }
}
