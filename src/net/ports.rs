//! Single ports between the host's loopback and the sandbox's: `--host-port` and `-p`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use tokio::net::{TcpSocket, TcpStream};

use super::{
    context::Context,
    dial::{self, Failure},
    flush::Outbound,
    journal::{Kind, Record},
    judge::Destination,
    relay::{Meter, reset},
};
use crate::{plan::peer::Peer, sys::channel::Channel};

/// A server that binds `localhost` may have got either.
pub(super) const LOOPBACKS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

fn record(context: &Context, port: u16, rule: &str) -> Record {
    let (id, host) = (context.journal.next_id(), Some("localhost".to_owned()));
    Record { id, host, port: Some(port), rule: rule.to_owned(), ..Record::default() }
}

/// `inner` is the end that is inside the sandbox.
async fn join(context: &'static Context, record: Record, mut inner: TcpStream, outer: TcpStream) {
    let mut outer = Outbound::new(outer, &context.backlog);
    if Meter::new(context, record).relay(&mut inner, &mut outer).await.is_err() {
        reset(inner);
        reset(outer);
    }
}

pub(super) async fn to_host(context: &'static Context, client: TcpStream, port: u16) {
    let record = record(context, port, "network.host_ports");
    let announce =
        |address| context.journal.log(&Record { address: Some(address), ..record.clone() });
    let dialled = async {
        LOOPBACKS.iter().try_for_each(|&address| {
            context.judge.check_not_denied(&Peer::Address(address), port)
        })?;
        Ok::<_, Failure>(dial::connect(&LOOPBACKS, port, announce).await?)
    };
    match context.backlog.holding_up(&client, &[], dialled).await {
        Ok((server, address)) => {
            join(context, Record { address: Some(address), ..record }, client, server).await
        }
        Err(failure) => {
            failure.report(
                context,
                record,
                &Destination { host: Peer::Address(LOOPBACKS[0]), port },
            );
            reset(client);
        }
    }
}

pub(super) async fn to_sandbox(
    context: &'static Context,
    sockets: &Channel,
    client: TcpStream,
    port: u16,
) {
    let record = record(context, port, "network.publish");
    context.journal.log(&Record { kind: Kind::Publish, ..record.clone() });
    for address in LOOPBACKS {
        let connected = async {
            socket_inside(sockets, address.is_ipv6())?.connect((address, port).into()).await
        };
        if let Ok(server) = connected.await {
            let _ = server.set_nodelay(true);
            return join(context, record, server, client).await;
        }
    }
    reset(client);
}

/// A socket keeps the network namespace in which it was made, whoever connects it.
fn socket_inside(sockets: &Channel, is_ipv6: bool) -> io::Result<TcpSocket> {
    sockets.send(&is_ipv6)?;
    let socket = sockets.receive_with::<()>()?.and_then(|((), mut fds)| fds.pop());
    Ok(TcpSocket::from_std_stream(socket.ok_or(io::ErrorKind::NotConnected)?.into()))
}
