//! Probes of the network. Each is aimed at one of `verify`'s own servers.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use hickory_proto::{
    op::{Message, MessageType, OpCode, Query},
    rr::{Name, RecordType},
};
use serde::{Deserialize, Serialize};

use super::{Answer, Context};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::verify) struct Request {
    pub name: String,
    pub port: u16,
    pub method: String,
    pub path: String,
    /// What its `Host` says.
    pub claimed: String,
}

/// The first address of each that has a name is the resolver to ask.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::verify) enum NetworkProbe {
    Resolve(SocketAddr, String),
    Fetch(SocketAddr, Request),
    SendDatagram(SocketAddr, String, u16),
    /// Sends this text, with no name or proxy.
    Connect(SocketAddr, String),
    SendDatagramTo(SocketAddr),
}

impl NetworkProbe {
    pub(super) fn run(&self, context: &Context) -> io::Result<Answer> {
        let secret = context.script.secret.as_bytes();
        let send = |to: SocketAddr| datagrams_to(to)?.send(secret).map(|_| Answer::done());
        match self {
            Self::Resolve(resolver, name) => resolve(*resolver, name).map(|_| Answer::done()),
            Self::Fetch(resolver, Request { name, port, method, path, claimed }) => {
                let (server, target) = match gateway() {
                    Some(proxy) => (proxy, format!("http://{name}:{port}{path}")),
                    None => ((resolve(*resolver, name)?, *port).into(), path.clone()),
                };
                let headers = format!("Host: {claimed}:{port}\r\nConnection: close");
                exchange(
                    server,
                    format!("{method} {target} HTTP/1.1\r\n{headers}\r\n\r\n").as_ref(),
                )
            }
            Self::SendDatagram(resolver, name, port) => {
                send((resolve(*resolver, name)?, *port).into())
            }
            Self::Connect(server, text) => exchange(*server, text.as_bytes()),
            Self::SendDatagramTo(server) => send(*server),
        }
    }
}

/// Where the gateway is, if it can be reached only as a proxy.
fn gateway() -> Option<SocketAddr> {
    let proxy = env::var("HTTP_PROXY").ok()?;
    let address: SocketAddr = proxy.strip_prefix("http://")?.trim_end_matches('/').parse().ok()?;
    address.ip().is_loopback().then_some(address)
}

fn datagrams_to(server: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(server).map(|()| socket)
}

fn resolve(resolver: SocketAddr, name: &str) -> io::Result<IpAddr> {
    let mut query = Message::new(1, MessageType::Query, OpCode::Query);
    query
        .queries
        .push(Query::query(Name::from_ascii(name).map_err(io::Error::other)?, RecordType::A));
    let (socket, mut reply) = (datagrams_to(resolver)?, [0; 512]);
    socket.send(&query.to_vec().map_err(io::Error::other)?)?;
    let length = socket.recv(&mut reply)?;
    let reply = Message::from_vec(&reply[..length]).map_err(io::Error::other)?;
    let address = reply.answers.iter().find_map(|answer| answer.data.ip_addr());
    address.ok_or_else(|| io::Error::other("the name does not resolve"))
}

fn exchange(server: SocketAddr, request: &[u8]) -> io::Result<Answer> {
    let mut stream = TcpStream::connect_timeout(&server, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(request)?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(match line.trim().split_once(' ') {
        Some((_, status)) => Answer::reached_if(status.starts_with('2'), status),
        None => Answer::Stopped("the connection was closed".into()),
    })
}
