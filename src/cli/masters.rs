//! Connections to the masters, for the commands that change something. It is a `Network`, so they
//! send the messages, and run the protocols, that routers and storages do.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use vshard::config::{Config, InstanceId, ReplicasetId};
use vshard::iproto::reply::Reply;
use vshard::iproto::{key, scan};
use vshard::protocol::error::{Code, Error, Origin, Result};
use vshard::protocol::network::{Kind, Level, Link, Network};
use vshard::protocol::peers::Peers;
use vshard::protocol::time::Instant;
use vshard::protocol::wait::Wait;
use vshard::protocol::wire::{Command, Way};
use vshard::runtime::client::{Client, SERVICE, within};
use vshard::runtime::survey;
use vshard::status::scene::Scene;
use vshard::text::excerpt;

/// A silent replica holds the search for a master up for this long.
const LOOK: Duration = Duration::from_secs(2);
const LOOK_PAUSE: Duration = Duration::from_millis(100);
const NIL: &[u8] = &[0xc0];

pub struct Masters {
    config: Config,
    started: std::time::Instant,
    links: RefCell<BTreeMap<ReplicasetId, Connection>>,
}

/// It carries one request at a time.
#[derive(Clone)]
pub struct Connection(Rc<Line>);

struct Line {
    instance: InstanceId,
    label: String,
    kind: Cell<Option<Kind>>,
    /// A request takes it, and gives it back only with the answer.
    client: Cell<Option<Client>>,
}

/// A storage's error, returned or raised.
#[derive(Deserialize)]
struct Refusal {
    name: Option<Code>,
    message: String,
}

impl Refusal {
    fn into_error(self, origin: Origin) -> Error {
        let text = match self.message.starts_with("There is no command") {
            true => "it runs an earlier release of this module".to_owned(),
            false => excerpt(self.message, 400),
        };
        let code = self.name.unwrap_or(Code::Plain);
        Error::Host { code, bucket_id: None, original: Rc::new(text) }.from_peer(origin)
    }
}

fn read_answer<T: DeserializeOwned>(reply: &Reply) -> Result<T> {
    if reply.error_code().is_some() {
        let text = reply.text(key::ERROR_MESSAGE).unwrap_or_default();
        let plain = |_| Refusal { name: None, message: String::from_utf8_lossy(text).into() };
        return Err(serde_json::from_slice(text).unwrap_or_else(plain).into_error(Origin::Raised));
    }
    let unexpected = |cause: &dyn Display| {
        Error::plain(format!("it gave an unexpected answer: {}", excerpt(cause.to_string(), 100)))
    };
    let mut data = reply.data;
    if !scan::is_shallow(data) || rmp::decode::read_array_len(&mut data).is_err() {
        return Err(unexpected(&"it is not a list of values"));
    }
    let mut values = scan::values(data);
    match (values.next().unwrap_or(NIL), values.next()) {
        (NIL, Some(error)) if error != NIL => {
            let refusal: Refusal = rmp_serde::from_slice(error).map_err(|e| unexpected(&e))?;
            Err(refusal.into_error(Origin::Refused))
        }
        (answer, _) => rmp_serde::from_slice(answer).map_err(|e| unexpected(&e)),
    }
}

/// The function to call, and its arguments.
fn encode<C: Command>(command: &C) -> (String, Vec<u8>) {
    let own = rmp_serde::to_vec_named(&command.arguments()).expect("a message can be encoded");
    let mut rest = &own[..];
    // No arguments at all are encoded as nil.
    let count = rmp::decode::read_array_len(&mut rest).unwrap_or(0);
    let (mut bytes, is_service) = (Vec::new(), C::WAY == Way::Service);
    _ = rmp::encode::write_array_len(&mut bytes, count + u32::from(is_service));
    if is_service {
        _ = rmp::encode::write_str(&mut bytes, C::NAME);
    }
    bytes.extend(rest);
    (if is_service { SERVICE.to_owned() } else { format!("vshard.storage.{}", C::NAME) }, bytes)
}

impl Link for Connection {
    fn instance(&self) -> InstanceId {
        self.0.instance.clone()
    }

    fn label(&self) -> String {
        self.0.label.clone()
    }

    fn kind(&self) -> Option<Kind> {
        self.0.kind.get()
    }

    fn set_kind(&self, kind: Kind) {
        self.0.kind.set(Some(kind));
    }

    /// A request's own deadline is all that ends its wait.
    fn probe(&self) -> bool {
        false
    }

    fn ask<C: Command>(&self, command: C) -> impl Future<Output = Result<C::Answer>> + 'static {
        let line = self.0.clone();
        async move {
            let lost = |cause: &dyn Display| Error::plain(format!("{} {cause}", line.label));
            let mut client = line.client.take().ok_or_else(|| lost(&"lost the connection"))?;
            let (function, arguments) = encode(&command);
            let reply = client.call_encoded(&function, &arguments).await;
            let answer = read_answer(&reply.map_err(|trouble| lost(&trouble))?);
            line.client.set(Some(client));
            answer
        }
    }

    fn tell<C: Command>(&self, _: C) {
        unreachable!("the command waits for every answer");
    }
}

impl Masters {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            started: std::time::Instant::now(),
            links: RefCell::default(),
        }
    }

    /// Asks on the one connection that it keeps to that master. The error is a whole sentence.
    pub async fn request<C: Command>(
        &self,
        replicaset: &ReplicasetId,
        timeout: Duration,
        command: C,
    ) -> std::result::Result<C::Answer, String> {
        let deadline = self.after(timeout);
        let asking = async {
            let link = self.identified_link(replicaset, None, deadline).await?;
            if !link.is_ours() {
                return Err(Error::plain("its master runs tarantool/vshard, which cannot do that"));
            }
            self.ask(&link, deadline, command).await
        };
        asking.await.map_err(|error| format!("{replicaset}: {}", self.describe(&error)))
    }

    async fn find(&self, id: &ReplicasetId, deadline: Instant) -> Result<Connection> {
        let mut config = self.config.clone();
        config.sharding.retain(|other, _| other == id);
        let survey =
            survey::survey_with_sizes(&config, LOOK.min(deadline - self.now()), None).await;
        let scene = Scene::new(&config, &survey);
        let shard =
            scene.shards.first().ok_or(Error::NoSuchReplicaset { replicaset: id.clone() })?;
        let master =
            shard.master().filter(|_| shard.claimants().count() == 1).ok_or_else(|| {
                Error::plain(format!(
                    "replicaset {id} does not have exactly one master; `vshard status` says why"
                ))
            })?;
        let (instance, label) = (master.id.clone(), master.label.clone());
        let connecting = Client::connect_verified(&shard.config.instances[&instance].endpoint, &[]);
        let client =
            within(LOOK, connecting).await.map_err(|it| Error::plain(format!("{label} {it}")))?;
        Ok(Connection(Rc::new(Line {
            instance,
            label,
            kind: Cell::new(None),
            client: Cell::new(Some(client)),
        })))
    }
}

impl Network for Masters {
    type Link = Connection;

    fn now(&self) -> Instant {
        Instant::at(self.started.elapsed().as_secs_f64())
    }

    async fn sleep_until(&self, time: Instant) {
        tokio::time::sleep(time - self.now()).await;
    }

    async fn connect(
        &self,
        id: &ReplicasetId,
        _: Option<&InstanceId>,
        deadline: Instant,
    ) -> Result<Connection> {
        if let Some(link) = self.links.borrow().get(id) {
            return Ok(link.clone());
        }
        loop {
            match self.find(id, deadline).await {
                Ok(link) => {
                    return Ok(self.links.borrow_mut().entry(id.clone()).or_insert(link).clone());
                }
                Err(error) if self.after(2 * LOOK_PAUSE) >= deadline => return Err(error),
                Err(_) => self.sleep(LOOK_PAUSE).await,
            }
        }
    }

    fn recheck(&self, replicaset: &ReplicasetId) {
        self.links.borrow_mut().remove(replicaset);
    }

    fn describe(&self, error: &Error) -> String {
        match error.cause() {
            Error::Host { original, .. } => original.downcast_ref().cloned().unwrap_or_default(),
            Error::Plain { reason }
            | Error::InvalidCfg { reason }
            | Error::Timeout { reason: Some(reason) } => reason.clone(),
            Error::NoSuchReplicaset { replicaset } => {
                format!("the config has no replicaset {replicaset}")
            }
            other => format!("{other:?}"),
        }
    }

    fn log(&self, _: Level, _: &'static str, _: &[&dyn Display]) {}
}
