//! Socket clients, and a server with its client in one process.
//!
//! A kind is `stream`, `datagram`, `abstract`, `tcp` or `udp`. For the last two the address is a loopback port.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};

use anyhow::{Result, bail, ensure};

const MESSAGE: &[u8; 5] = b"hello";

/// Sends a short message to a listener.
pub fn send(kind: &str, address: &str) -> Result<()> {
    match kind {
        "stream" => UnixStream::connect(address)?.write_all(MESSAGE)?,
        "datagram" => drop(UnixDatagram::unbound()?.send_to(MESSAGE, address)?),
        "abstract" => {
            let address = SocketAddr::from_abstract_name(address)?;
            UnixStream::connect_addr(&address)?.write_all(MESSAGE)?;
        }
        "tcp" => TcpStream::connect(("localhost", address.parse()?))?.write_all(MESSAGE)?,
        "tcp-by-address" => {
            TcpStream::connect(("127.0.0.1", address.parse()?))?.write_all(MESSAGE)?
        }
        "udp" => drop(
            UdpSocket::bind("127.0.0.1:0")?.send_to(MESSAGE, ("127.0.0.1", address.parse()?))?,
        ),
        _ => bail!("no such kind of socket: {kind}"),
    }
    Ok(())
}

/// Listens, sends to that listener, and checks what arrives.
pub fn talk_to_self(kind: &str, address: &str) -> Result<()> {
    let mut received = [0; MESSAGE.len()];
    match kind {
        "tcp" => {
            let listener = TcpListener::bind(("127.0.0.1", address.parse()?))?;
            send(kind, address)?;
            listener.accept()?.0.read_exact(&mut received)?;
        }
        "datagram" => {
            let socket = UnixDatagram::bind(address)?;
            send(kind, address)?;
            socket.recv(&mut received)?;
        }
        _ => {
            let listener = match kind {
                "abstract" => UnixListener::bind_addr(&SocketAddr::from_abstract_name(address)?)?,
                _ => UnixListener::bind(address)?,
            };
            send(kind, address)?;
            listener.accept()?.0.read_exact(&mut received)?;
        }
    }
    ensure!(received == *MESSAGE, "received {received:?}");
    Ok(())
}
