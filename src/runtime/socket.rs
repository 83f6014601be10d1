//! A TCP or Unix connection: a `Stream` while the runtime drives it, a `Socket` once the host does.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixStream};

use crate::config::Address;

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

impl Stream {
    pub async fn connect(address: &Address) -> io::Result<Self> {
        match address {
            Address::Unix(path) => Ok(Self::Unix(UnixStream::connect(path).await?)),
            Address::Tcp { host, port } => {
                let host = host.as_deref().unwrap_or("localhost");
                let stream = TcpStream::connect((host, *port)).await?;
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
