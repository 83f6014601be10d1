//! Connects, authenticates and checks who answered. The connection then either serves the
//! runtime's own questions, or is handed to the host for users' calls.

use std::io;
use std::time::Duration;

use rmpv::Value;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::socket::{Socket, Stream};
use crate::config::{Endpoint, Password};
use crate::iproto::greeting::{self, Greeting};
use crate::iproto::reply::{Inbox, Reply};
use crate::iproto::request::Request;
use crate::iproto::{ProtocolError, feature, key, kind, scan};
use crate::limits;
use crate::routing::view::{Trouble, TroubleKind, WrongName};
use crate::text::excerpt;

/// The storage function behind which all sub-commands live.
pub const SERVICE: &str = "vshard.storage._call";

/// The first version that answers the ID request.
const NEGOTIATES_SINCE: (u32, u32) = (2, 10);

/// Tarantool's error codes.
const UNKNOWN_REQUEST_TYPE: u32 = 48;
const LOADING: u32 = 116;

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::new(TroubleKind::Unreachable, format!("lost the connection: {error}"))
    }
}

impl From<ProtocolError> for Trouble {
    fn from(error: ProtocolError) -> Self {
        Self::new(TroubleKind::Protocol, error.to_string())
    }
}

pub fn silence(waited: Duration) -> Trouble {
    Trouble::new(TroubleKind::Silent, format!("did not answer in {} s", waited.as_secs_f64()))
}

/// Runs `work`, and calls it trouble if that takes longer than `limit`.
pub async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Trouble>>,
) -> Result<T, Trouble> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(silence(limit)))
}

fn error_text(reply: &Reply) -> String {
    excerpt(reply.text(key::ERROR_MESSAGE).unwrap_or_default(), 200)
}

/// An instance listens before it has read its data, and until then turns everyone away.
fn still_starting() -> Trouble {
    Trouble::new(TroubleKind::Unreachable, "is unreachable: it is still starting")
}

/// The `message` of a vshard error, which arrives as JSON when a storage raised it.
fn gist(message: &[u8]) -> String {
    #[derive(Deserialize)]
    struct Raised {
        message: String,
    }
    match serde_json::from_slice::<Raised>(message) {
        Ok(raised) => excerpt(raised.message, 300),
        Err(_) => excerpt(message, 300),
    }
}

/// The first value that a function returned. An error that it raised, or returned after a nil,
/// is trouble of the kind `Disabled`: the connection is still good.
pub fn first_result<T: DeserializeOwned>(reply: &Reply) -> Result<T, Trouble> {
    let refusal = |message: &[u8]| {
        Trouble::new(TroubleKind::Disabled, format!("does not take calls: {}", gist(message)))
    };
    if reply.error_code().is_some() {
        return Err(refusal(reply.text(key::ERROR_MESSAGE).unwrap_or_default()));
    }
    let mut values = reply.data;
    if !scan::is_shallow(values) || rmp::decode::read_array_len(&mut values).is_err() {
        return Err(ProtocolError::Malformed.into());
    }
    if let [0xc0, error @ ..] = values
        && let Ok(error) = rmpv::decode::read_value(&mut &*error)
    {
        return Err(refusal(error["message"].as_slice().or(error.as_slice()).unwrap_or_default()));
    }
    rmp_serde::from_slice(values).map_err(|error| {
        let text = format!("gave an unexpected answer: {}", excerpt(error.to_string(), 100));
        Trouble::new(TroubleKind::Disabled, text)
    })
}

/// Where names are keys, the greeting cannot show who answered: the storage's `info` does.
pub fn check_name(endpoint: &Endpoint, found: Option<&str>) -> Result<(), Trouble> {
    let Some(expected) = endpoint.expected_name.as_deref() else { return Ok(()) };
    // An instance from before names has none yet, and its UUID has vouched for it.
    // An anonymous replica never has one.
    let may_lack_name = endpoint.uuid.is_some() || endpoint.is_anonymous;
    if found == Some(expected) || found.is_none() && may_lack_name {
        return Ok(());
    }
    let found = found.map(|name| excerpt(name, 80));
    let trouble = mismatch(&excerpt(expected, 80), found.as_deref().unwrap_or("no name"));
    Err(Trouble { wrong_name: Some(WrongName { found }), ..trouble })
}

fn mismatch(expected: &str, found: &str) -> Trouble {
    let text = format!("is another instance: expected {expected}, found {found}");
    Trouble::new(TroubleKind::Identity, text)
}

pub struct Client {
    stream: Stream,
    inbox: Inbox,
    last_sync: u64,
    pub has_watchers: bool,
    /// Whether a call's arguments may hold tuples with formats.
    pub takes_tuples: bool,
}

impl Client {
    /// `features` are the optional parts of the protocol that the caller can decode.
    pub async fn connect(endpoint: &Endpoint, features: &[u8]) -> Result<Self, Trouble> {
        let stream = Stream::connect(&endpoint.uri).await.map_err(|error| Trouble {
            is_refused: error.kind() == io::ErrorKind::ConnectionRefused,
            ..Trouble::new(TroubleKind::Unreachable, format!("is unreachable: {error}"))
        })?;
        let mut client = Self {
            stream,
            inbox: Inbox::new(limits::CONTROL_MESSAGE_BYTES),
            last_sync: 0,
            has_watchers: false,
            takes_tuples: false,
        };
        let greeting = loop {
            client.receive().await?;
            if let Some(greeting) = Greeting::parse(client.inbox.pending())? {
                break greeting;
            }
        };
        client.inbox.consume(greeting::SIZE);
        if let (Some(expected), Some(found)) = (endpoint.uuid, greeting.uuid)
            && expected != found
        {
            return Err(mismatch(&expected.to_string(), &found.to_string()));
        }
        let mut method = None;
        if greeting.version >= NEGOTIATES_SINCE {
            method = client.negotiate(features).await?;
        }
        if let Some(login) = &endpoint.uri.login {
            let scramble =
                greeting.scramble(endpoint.uri.password.as_ref().unwrap_or(&Password::default()));
            client.authenticate(login, &scramble, method).await?;
        }
        Ok(client)
    }

    /// Like [`Self::connect`], and checks the instance's name too where names are keys.
    pub async fn connect_verified(endpoint: &Endpoint, features: &[u8]) -> Result<Self, Trouble> {
        #[derive(Deserialize)]
        struct Named {
            name: Option<String>,
        }
        let mut client = Self::connect(endpoint, features).await?;
        if endpoint.expected_name.is_some() {
            let info: Named = client.call(SERVICE, vec!["info".into()]).await?;
            check_name(endpoint, info.name.as_deref())?;
        }
        Ok(client)
    }

    /// Returns the server's authentication method, if it is one that this client lacks.
    async fn negotiate(&mut self, features: &[u8]) -> Result<Option<String>, Trouble> {
        let reply = self.exchange(Request::Id { features }).await?;
        match reply.error_code() {
            // A pre-release may have the version but not the request.
            None | Some(UNKNOWN_REQUEST_TYPE) => {}
            Some(LOADING) => return Err(still_starting()),
            Some(_) => {
                let text = format!("refused to agree on the protocol: {}", error_text(&reply));
                return Err(Trouble::new(TroubleKind::Protocol, text));
            }
        }
        let theirs = reply.field(key::FEATURES).map(rmp_serde::from_slice::<Vec<u64>>);
        let method = reply.text(key::AUTH_TYPE).filter(|method| *method != b"chap-sha1");
        let method = method.map(|method| excerpt(method, 20));
        let theirs = theirs.and_then(Result::ok).unwrap_or_default();
        self.has_watchers = theirs.contains(&feature::WATCHERS.into());
        self.takes_tuples = theirs.contains(&feature::ARGUMENT_TUPLE_EXTENSION.into());
        Ok(method)
    }

    /// The scramble reveals no password, so it is tried even if the server prefers another
    /// method: this user may have been created with chap-sha1.
    async fn authenticate(
        &mut self,
        login: &str,
        scramble: &[u8],
        preferred: Option<String>,
    ) -> Result<(), Trouble> {
        let reply = self.exchange(Request::Auth { login, scramble }).await?;
        match reply.error_code() {
            None => return Ok(()),
            Some(LOADING) => return Err(still_starting()),
            Some(_) => {}
        }
        let mut text = format!(
            "rejected the user '{}' or the password: {}",
            excerpt(login, 80),
            error_text(&reply),
        );
        if let Some(method) = preferred {
            text += &format!("; it prefers auth_type '{method}', which is not supported");
        }
        Err(Trouble::new(TroubleKind::Denied, text))
    }

    /// Returns the id that the reply will carry.
    pub async fn send(&mut self, request: Request<'_>) -> Result<u64, Trouble> {
        self.last_sync += 1;
        let mut bytes = Vec::new();
        request.write(self.last_sync, &mut bytes);
        self.stream.write_all(&bytes).await?;
        Ok(self.last_sync)
    }

    pub async fn send_call(&mut self, function: &str, args: Vec<Value>) -> Result<u64, Trouble> {
        let mut encoded = Vec::new();
        rmpv::encode::write_value(&mut encoded, &Value::Array(args))
            .expect("a Vec takes any write");
        self.send(Request::Call { function: function.as_bytes(), args: &encoded }).await
    }

    async fn receive(&mut self) -> io::Result<usize> {
        loop {
            self.stream.readable().await?;
            match self.inbox.fill(|spare| self.stream.try_read(spare)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
    }

    /// The next reply or event. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Reply<'_>, Trouble> {
        while !self.inbox.has_reply()? {
            self.receive().await?;
        }
        let reply = self.inbox.take()?.ok_or(ProtocolError::Malformed)?;
        // An error that answers no request is about the connection. That of an on_connect
        // trigger carries whatever id the server's message last held.
        if reply.error_code().is_some() && !(1..=self.last_sync).contains(&reply.sync) {
            let text = format!("refused the connection: {}", error_text(&reply));
            return Err(Trouble::new(TroubleKind::Unreachable, text));
        }
        Ok(reply)
    }

    /// For a connection with no other request in flight and no subscription.
    async fn exchange(&mut self, request: Request<'_>) -> Result<Reply<'_>, Trouble> {
        let sync = self.send(request).await?;
        self.reply_to(sync).await
    }

    async fn reply_to(&mut self, sync: u64) -> Result<Reply<'_>, Trouble> {
        let reply = self.next().await?;
        let is_final = reply.kind == kind::OK || reply.error_code().is_some();
        if reply.sync == sync && is_final {
            Ok(reply)
        } else {
            Err(ProtocolError::Malformed.into())
        }
    }

    /// Calls a function and decodes its first result. No other request may be in flight.
    pub async fn call<T: DeserializeOwned>(
        &mut self,
        function: &str,
        args: Vec<Value>,
    ) -> Result<T, Trouble> {
        let sync = self.send_call(function, args).await?;
        first_result(&self.reply_to(sync).await?)
    }

    /// Like [`Self::call`], with the arguments as one MessagePack array, and the reply as it came.
    pub async fn call_encoded(
        &mut self,
        function: &str,
        args: &[u8],
    ) -> Result<Reply<'_>, Trouble> {
        let sync = self.send(Request::Call { function: function.as_bytes(), args }).await?;
        self.reply_to(sync).await
    }

    /// Like [`Self::call`], for a caller who reads the error that the function returns after a nil.
    pub async fn try_call<T: DeserializeOwned, E: DeserializeOwned>(
        &mut self,
        function: &str,
        args: Vec<Value>,
    ) -> Result<Result<T, E>, Trouble> {
        let sync = self.send_call(function, args).await?;
        let reply = self.reply_to(sync).await?;
        let refusal = scan::is_shallow(reply.data).then(|| rmp_serde::from_slice(reply.data));
        match refusal {
            Some(Ok(((), error))) => Ok(Err(error)),
            _ => first_result(&reply).map(Ok),
        }
    }

    pub fn into_socket(self) -> io::Result<Socket> {
        self.stream.into_socket()
    }
}

#[cfg(test)]
mod tests {
    use super::gist;

    #[test]
    fn the_message_of_a_raised_error_is_read_wherever_it_stands_and_whatever_it_holds() {
        assert_eq!(gist(br#"{"code":33,"message":"it is \"off\""}"#), r#"it is "off""#);
        assert_eq!(gist(br#"{"prev":{"message":"inner","code":1},"message":"outer"}"#), "outer");
        assert_eq!(gist(b"not JSON\n"), "not JSON\\n");
    }
}
