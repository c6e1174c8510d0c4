//! The gateway's process: gathers what it needs of the host, gives up the host, and serves.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
    time::Duration,
};

use nix::sys::signal::SigSet;
use rustix::{
    net::sockopt,
    process::{DumpableBehavior, Resource, Rlimit, Signal},
};
use serde::{Deserialize, Serialize};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    runtime,
    sync::watch,
    task::{LocalSet, spawn_local},
    time::sleep,
};

use super::{
    Door,
    address::Routes,
    connection::{self, Client},
    context::{Context, Slot, Slots},
    dial::CompanyProxy,
    explicit,
    flush::{self, Backlog},
    journal::{Findings, Journal, Record},
    judge::{Destination, Judge},
    ports,
    refusal::Refusal,
    relay::reset,
    resolver::Resolver,
    secrets::Secrets,
    stub::{self, Stub},
    tls::Tls,
};
use crate::{
    confine::privileges,
    error::{Error, Result, Step},
    plan::Network,
    seccomp,
    sys::{self, channel::Channel},
};

#[derive(Serialize, Deserialize)]
pub(super) enum ToGateway {
    /// Comes with one descriptor for each entry.
    Doors(Vec<Door>),
    /// Asks for the findings so far.
    Report,
    /// The sandbox is gone. What it sent may go on leaving until the channel ends.
    Finish,
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromGateway {
    Ready { stand_ins: Vec<String>, trusted: Option<String> },
    Failed(Error),
    Findings(Findings),
    Finished(Findings),
}

/// A listener on the host, and the port inside to which it leads.
pub(super) type Published = (OwnedFd, u16);

/// For a child that has just been forked, and that never frees what it inherited.
pub(super) fn run(network: &'static Network, published: Vec<Published>, channel: Channel) -> ! {
    // Unwinding would run the supervisor's destructors here.
    std::panic::set_hook(Box::new(|_| sys::process::exit(1)));
    let channel = Box::leak(Box::new(channel));
    match serve(network, published, channel) {
        Ok(findings) => leave(channel, &FromGateway::Finished(findings)),
        Err(error) => leave(channel, &FromGateway::Failed(error)),
    }
}

fn leave(channel: &Channel, last_words: &FromGateway) -> ! {
    // If this fails the supervisor is gone, and nobody is left to tell.
    sys::process::exit(channel.send(last_words).is_err().into())
}

fn serve(
    network: &'static Network,
    published: Vec<Published>,
    channel: &'static Channel,
) -> Result<Findings> {
    // Should the supervisor have died already, the channel says so.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .step("arm the parent-death signal")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .step("hide the gateway's memory")?;
    // What the terminal sends is meant for the command.
    SigSet::all().thread_set_mask().step("block signals")?;

    let secrets = Secrets::from_env(&network.secrets)?;
    let proxy = if network.is_on() { CompanyProxy::from_env()? } else { CompanyProxy::none() };
    let tls = network.terminates_tls().then(Tls::new).transpose();
    let (tls, trusted) = tls.step("make the run's certificate authority")?.unzip();
    channel
        .send(&FromGateway::Ready { stand_ins: secrets.stand_ins().collect(), trusted })
        .step("reach the supervisor")?;

    let log = network.audit_log.as_ref().and_then(|log| log.file.as_ref());
    let keep = published.iter().map(|(listener, _)| listener.as_fd()).chain(log.map(AsFd::as_fd));
    sys::process::close_all_from(0, &keep.chain([channel.as_fd()]).collect::<Vec<_>>())
        .step("close the caller's descriptors")?;
    let context = Box::leak(Box::new(Context {
        judge: Judge(network),
        journal: Journal::new(log, Box::new(|error| leave(channel, &FromGateway::Failed(error)))),
        stub: Stub::new(),
        resolver: Resolver::new(&network.dns),
        routes: Routes::open().step("ask for the host's routes")?,
        proxy,
        secrets,
        tls,
        slots: Slots::within(raise_descriptor_limit()),
        backlog: Backlog::default(),
        is_closing: watch::Sender::new(false),
    }));
    let runtime =
        runtime::Builder::new_current_thread().enable_all().build().step("start the gateway")?;
    confine()?;

    let tasks = LocalSet::new();
    tasks.block_on(&runtime, obey(context, published, channel)).step("run the gateway")?;
    // Transfers that are cut off here write their last records.
    drop(tasks);
    Ok(context.journal.take_findings())
}

/// Returns the limit that holds.
fn raise_descriptor_limit() -> u64 {
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    let raised = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    if raised.is_ok() { maximum } else { current }.unwrap_or(u64::MAX)
}

fn confine() -> Result<()> {
    sys::process::forget_invocation(c"agentbox-gateway");
    rustix::thread::set_name(c"agentbox-net").step("name the gateway")?;
    privileges::drop_remaining()?;
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    sys::security::load_filter(seccomp::GATEWAY).step("confine the gateway")
}

async fn obey(
    context: &'static Context,
    mut published: Vec<Published>,
    channel: &'static Channel,
) -> io::Result<()> {
    let orders = channel.watch()?;
    let next_order = async || {
        while !channel.is_readable() {
            orders.readable().await?.clear_ready();
        }
        io::Result::Ok(())
    };
    loop {
        next_order().await?;
        match channel.receive_with()? {
            Some((ToGateway::Doors(doors), sockets)) => {
                for (door, socket) in doors.into_iter().zip(sockets) {
                    open(context, door, socket, &mut published)?;
                }
            }
            Some((ToGateway::Report, _)) => {
                judge_waiting().await;
                channel.send(&FromGateway::Findings(context.journal.take_findings()))?;
            }
            Some((ToGateway::Finish, _)) | None => break,
        }
    }
    context.is_closing.send_replace(true);
    judge_waiting().await;
    flush::finish(context, next_order()).await;
    Ok(())
}

/// Yields twice: for the listeners to take what is waiting, and for those connections to be judged.
async fn judge_waiting() {
    tokio::task::yield_now().await;
    tokio::task::yield_now().await;
}

fn open(
    context: &'static Context,
    door: Door,
    socket: OwnedFd,
    published: &mut Vec<Published>,
) -> io::Result<()> {
    match door {
        Door::Sockets => {
            let sockets = Rc::new(Channel::from(socket));
            published.drain(..).try_for_each(|(listener, port)| {
                let sockets = Rc::clone(&sockets);
                accept(context, listener, move |slot, client| {
                    let sockets = Rc::clone(&sockets);
                    holding(slot, async move {
                        ports::to_sandbox(context, &sockets, client, port).await
                    })
                })
            })
        }
        Door::DnsDatagrams => {
            rustix::io::ioctl_fionbio(&socket, true)?;
            spawn_local(stub::serve_datagrams(context, UdpSocket::from_std(socket.into())?));
            Ok(())
        }
        Door::DnsStreams => accept(context, socket, move |slot, client| {
            holding(slot, stub::serve_stream(context, client))
        }),
        Door::HostPort(port) => accept(context, socket, move |slot, client| {
            holding(slot, ports::to_host(context, client, port))
        }),
        Door::Proxy => accept(context, socket, move |slot, client| {
            explicit::serve(context, slot, Client::new(client))
        }),
        Door::Redirected => accept(context, socket, move |slot, client| async move {
            match original_destination(context, &client) {
                Some(destination) => {
                    connection::serve(context, slot, Client::new(client), destination).await
                }
                None => reset(client),
            }
        }),
    }
}

async fn holding<T>(_slot: Slot, task: impl Future<Output = T>) {
    task.await;
}

/// `None` for a client that came to the door itself, which must not lead to the host's loopback.
fn original_destination(context: &Context, client: &TcpStream) -> Option<Destination> {
    let address: SocketAddr = match client.local_addr().ok()? {
        SocketAddr::V4(_) => sockopt::ip_original_dst(client).ok()?.into(),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(client).ok()?.into(),
    };
    let host = context.stub.meant_by(address.ip().to_canonical());
    (!address.ip().is_loopback()).then_some(Destination { host, port: address.port() })
}

fn accept<F: Future<Output = ()> + 'static>(
    context: &'static Context,
    listener: OwnedFd,
    serve: impl Fn(Slot, TcpStream) -> F + 'static,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener.into())?;
    spawn_local(async move {
        loop {
            match (listener.accept().await, context.slots.take()) {
                (Ok((client, _)), Some(slot)) => {
                    let _ = client.set_nodelay(true);
                    spawn_local(serve(slot, client));
                }
                (Ok((client, _)), None) => {
                    let refusal = Refusal::TooManyConnections;
                    let record = original_destination(context, &client).map(|destination| {
                        Record::towards(context.journal.next_id(), &destination)
                    });
                    context.journal.log(&record.unwrap_or_default().refused(&refusal));
                    context.journal.count("connections".to_owned(), &refusal, Vec::new());
                    reset(client);
                }
                // Out of descriptors or memory for now.
                (Err(_), _) => sleep(Duration::from_millis(10)).await,
            }
        }
    });
    Ok(())
}
