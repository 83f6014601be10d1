//! A TCP or Unix connection: a `Stream` while the runtime drives it, a `Socket` once the host does.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{self, MsgFlags, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream, UnixStream, lookup_host};

use crate::config::{Address, Uri};
use crate::text::excerpt;

/// Keeps idle connections known to firewalls and NAT, which forget them within minutes.
const KEEPALIVE_SECONDS: u32 = 60;

pub enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
}

/// It never blocks.
#[derive(Debug)]
pub struct Socket(OwnedFd);

fn uninterrupted(mut call: impl FnMut() -> nix::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return Ok(result?),
        }
    }
}

/// The end of the stream is an error: a server never ends a connection that is in use.
fn before_end(length: usize) -> io::Result<usize> {
    match length {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed it")),
        length => Ok(length),
    }
}

/// Whether the two are of one family and, in IPv6, of one scope.
fn can_reach(own: &SocketAddr, peer: &SocketAddr) -> bool {
    let scope = |address: &SocketAddr| match address {
        SocketAddr::V4(_) => None,
        SocketAddr::V6(v6) => Some((v6.ip().is_loopback(), v6.ip().is_unicast_link_local())),
    };
    scope(own) == scope(peer)
}

/// Connects from an address of `interface`, as `net.box` does.
async fn connect_from(interface: &str, host: &str, port: u16) -> io::Result<TcpStream> {
    let own = getifaddrs()?.filter(|entry| entry.interface_name == interface).filter_map(|entry| {
        let address = entry.address?;
        let v6 = || address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6));
        address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4)).or_else(v6)
    });
    let own: Vec<_> = own.collect();
    let text = format!("no interface '{}' has an address that suits it", excerpt(interface, 40));
    let mut failure = io::Error::new(io::ErrorKind::AddrNotAvailable, text);
    for peer in lookup_host((host, port)).await? {
        let Some(source) = own.iter().find(|source| can_reach(source, &peer)) else { continue };
        let socket = if peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(*source)?;
        match socket.connect(peer).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl Stream {
    pub async fn connect(uri: &Uri) -> io::Result<Self> {
        match &uri.address {
            Address::Unix(path) => Ok(Self::Unix(UnixStream::connect(path).await?)),
            Address::Tcp { host, port } => {
                let host = host.as_deref().unwrap_or("localhost");
                let stream = match &uri.interface {
                    Some(interface) => connect_from(interface, host, *port).await?,
                    None => TcpStream::connect((host, *port)).await?,
                };
                stream.set_nodelay(true)?;
                socket::setsockopt(&stream, sockopt::KeepAlive, &true)?;
                socket::setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS)?;
                Ok(Self::Tcp(stream))
            }
        }
    }

    pub async fn readable(&self) -> io::Result<()> {
        match self {
            Self::Tcp(stream) => stream.readable().await,
            Self::Unix(stream) => stream.readable().await,
        }
    }

    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        before_end(match self {
            Self::Tcp(stream) => stream.try_read(buffer)?,
            Self::Unix(stream) => stream.try_read(buffer)?,
        })
    }

    pub async fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Tcp(stream) => stream.write_all(bytes).await,
            Self::Unix(stream) => stream.write_all(bytes).await,
        }
    }

    pub fn into_socket(self) -> io::Result<Socket> {
        Ok(Socket(match self {
            Self::Tcp(stream) => stream.into_std()?.into(),
            Self::Unix(stream) => stream.into_std()?.into(),
        }))
    }
}

impl Socket {
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        before_end(uninterrupted(|| socket::recv(self.as_raw_fd(), buffer, MsgFlags::empty()))?)
    }

    /// Never raises SIGPIPE, which would end a host that does not ignore it.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        uninterrupted(|| socket::send(self.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL))
    }

    /// Ends the connection and wakes whoever waits on the descriptor, which stays open.
    pub fn shut_down(&self) {
        // It fails only if the connection has ended already.
        _ = socket::shutdown(self.as_raw_fd(), socket::Shutdown::Both);
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
