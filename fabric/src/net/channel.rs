//! The handshake and the frames of a control connection, for both of its ends.
//!
//! Nothing here reads ahead, so a stream can be handed on after any message.

use std::io;

use farleaf_common::control::handshake::{HELLO_BYTES, Hello, Mismatch, NO_PROOF, Role, Secret};
use farleaf_common::control::wire::{Malformed, Message, body_bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A TCP or Unix stream.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// Why a connection is of no further use. The text describes the other end.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    /// The other end went away.
    #[error("it closed the connection")]
    Closed,
    /// The network failed.
    #[error("{0}")]
    Io(io::Error),
    /// The handshake failed.
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
    /// The other end broke the protocol.
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

impl ChannelError {
    /// A message that is well formed but has no place here.
    pub const UNEXPECTED: Self = Self::Malformed(Malformed("it is out of place"));
}

impl From<io::Error> for ChannelError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

/// The client's half of the handshake.
pub async fn greet(stream: &mut impl Stream, secret: &Secret) -> Result<(), ChannelError> {
    let client = secret.hello()?;
    stream.write_all(&client.0).await?;
    let server = read_hello(stream, secret).await?;
    stream.write_all(&secret.prove(Role::Client, &client, &server)).await?;
    let mut proof = NO_PROOF;
    stream.read_exact(&mut proof).await?;
    Ok(secret.verify(Role::Server, &client, &server, &proof)?)
}

/// The server's half of the handshake. It proves nothing to a client that has not proved itself.
pub async fn admit(stream: &mut impl Stream, secret: &Secret) -> Result<(), ChannelError> {
    let server = secret.hello()?;
    let client = read_hello(stream, secret).await;
    if !matches!(client, Err(ChannelError::Mismatch(Mismatch::Foreign) | ChannelError::Closed)) {
        // Sent after a mismatch too, so that the client can name it.
        stream.write_all(&server.0).await?;
    }
    let client = client?;
    let mut proof = NO_PROOF;
    stream.read_exact(&mut proof).await?;
    let verdict = secret.verify(Role::Client, &client, &server, &proof);
    let proof = verdict.map_or(NO_PROOF, |()| secret.prove(Role::Server, &client, &server));
    stream.write_all(&proof).await?;
    Ok(verdict?)
}

async fn read_hello(stream: &mut impl Stream, secret: &Secret) -> Result<Hello, ChannelError> {
    let (mut hello, mut filled) = ([0; HELLO_BYTES], 0);
    while filled < HELLO_BYTES {
        match stream.read(&mut hello[filled..]).await? {
            0 => return Err(ChannelError::Closed),
            count => filled += count,
        }
        secret.admits(&hello[..filled])?;
    }
    Ok(Hello(hello))
}

/// Sends one message.
pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> Result<(), ChannelError> {
    Ok(stream.write_all(&message.encode()).await?)
}

/// Receives one message. If the future is dropped, the stream is of no further use.
pub async fn receive<M: Message>(stream: &mut (impl AsyncRead + Unpin)) -> Result<M, ChannelError> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix).await?;
    let mut body = vec![0; body_bytes(prefix)?];
    stream.read_exact(&mut body).await?;
    Ok(M::decode(&body)?)
}
