//! The host that agentbox sees in a network test: a new network namespace, and its own `/etc`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rustix::net::{Shutdown, shutdown};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::harness::Caller::Root;
use crate::harness::{Run, Running, World};

/// Starts with only loopback.
pub struct Namespace<'a> {
    world: &'a World,
    holder: Running,
}

impl<'a> Namespace<'a> {
    pub fn new(world: &'a World) -> Self {
        let unshare = world.unconfined().by(Root).through(&["unshare", "--net"]);
        let holder = unshare.spawn_until_ready("ip link set lo up; echo ready; read _");
        let namespace = Self { world, holder };
        world.write(&namespace.etc("hosts"), "127.0.0.1 localhost\n");
        world.write(&namespace.etc("resolv.conf"), "nameserver 192.0.2.53\n");
        // Other sources ask a daemon of the real host.
        world.write(&namespace.etc("nsswitch.conf"), "hosts: files dns\n");
        namespace
    }

    pub fn pid(&self) -> Pid {
        self.holder.pid()
    }

    /// The file that covers `/etc/NAME`.
    pub fn etc(&self, name: &str) -> String {
        self.world.outside(&format!("etc/{name}"))
    }

    pub fn around<'r>(&self, run: Run<'r>) -> Run<'r> {
        let cover = format!("mount -t overlay -o lowerdir={}:/etc overlay /etc", self.etc(""));
        run.in_network_of(self.pid()).after_mounting(&cover)
    }

    /// Makes sockets in the namespace. They stay there, whichever thread then uses them.
    pub fn enter<T: Send>(&self, make: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            make()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Starts a service of the host, which answers every HTTP request with [`Service::PAGE`].
    pub fn serve(&self, address: &str) -> Service {
        let listener = self.enter(|| TcpListener::bind(address).unwrap());
        let service = Service { listener: listener.try_clone().unwrap(), visits: Arc::default() };
        let visits = service.visits.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().map_while(Result::ok) {
                visits.fetch_add(1, Ordering::SeqCst);
                let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
                if lines.any(|line| line.is_empty()) {
                    let (page, length) = (Service::PAGE, Service::PAGE.len());
                    let head = format!("Connection: close\r\nContent-Length: {length}");
                    let _ = write!(stream, "HTTP/1.1 200 OK\r\n{head}\r\n\r\n{page}");
                }
            }
        });
        service
    }
}

pub struct Service {
    listener: TcpListener,
    visits: Arc<AtomicUsize>,
}

impl Service {
    pub const PAGE: &str = "hello from the host\n";

    /// How many connections came since the last call.
    pub fn visits(&self) -> usize {
        self.visits.swap(0, Ordering::SeqCst)
    }
}

impl Drop for Service {
    /// Fails the thread's `accept`, which ends it.
    fn drop(&mut self) {
        let _ = shutdown(&self.listener, Shutdown::Both);
    }
}

/// The gateway among the children of a running agentbox.
#[track_caller]
pub fn gateway_of(supervisor: &Running) -> Pid {
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();
    let threads = fs::read_dir(format!("/proc/{}/task", supervisor.pid())).unwrap().flatten();
    let children: String =
        threads.map(|thread| read(format!("{}/children", thread.path().display()))).collect();
    let is_gateway = |pid: &&str| read(format!("/proc/{pid}/comm")) == "agentbox-net\n";
    let pid = children.split_whitespace().find(is_gateway).expect("a child named agentbox-net");
    assert!(read(format!("/proc/{pid}/cmdline")).starts_with("agentbox-gateway"));
    Pid::from_raw(pid.parse().unwrap()).unwrap()
}
