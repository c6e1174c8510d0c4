//! Unary gRPC calls over a Unix socket. Debian 12 has no `crictl`.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use http_body_util::{BodyExt as _, Full};
use hyper::Request;
use hyper::body::Bytes;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::percent_decode;
use tokio::net::UnixStream;

use super::process::PATIENCE;
use super::protobuf::Message;

/// A flag for compression, and a length.
const PREFIX_LENGTH: usize = 5;

/// Calls `method`, which is `PACKAGE.SERVICE/NAME`.
pub fn call(socket: &Path, method: &str, request: &Message) -> Result<Message> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let reply = async { tokio::time::timeout(PATIENCE, exchange(socket, method, request)).await? };
    runtime.block_on(reply).context(method.to_owned())
}

async fn exchange(socket: &Path, method: &str, Message(request): &Message) -> Result<Message> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);

    let frame = [&[0][..], &u32::try_from(request.len())?.to_be_bytes(), request].concat();
    let request = Request::post(format!("http://localhost/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(Full::new(Bytes::from(frame)))?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = body.collect().await?;

    // A failure may come with headers alone.
    let verdict = body.trailers().unwrap_or(&head.headers);
    let field = |name| verdict.get(name).map_or(&[][..], |value| value.as_bytes());
    let complaint = percent_decode(field("grpc-message")).decode_utf8_lossy();
    ensure!(field("grpc-status") == b"0", "{complaint}");
    Ok(Message(body.to_bytes()[PREFIX_LENGTH..].to_vec()))
}
