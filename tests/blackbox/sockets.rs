//! The host's sockets are out of reach, while sockets inside the sandbox work.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::harness::Caller::{Root, User};
use crate::harness::{Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(host_sockets_are_unreachable).in_guests(&[User]),
        test!(sockets_in_the_workspace_are_as_reported).in_guests(&[User]),
        test!(socket_granted_by_name_is_reachable),
        test!(loopback_is_the_only_interface).in_guests(&[Root]),
        test!(sockets_inside_work),
    ]
}

/// A canary socket. The kinds are the probe's.
struct Listener {
    kind: &'static str,
    address: String,
    socket: OwnedFd,
}

impl Listener {
    fn bind(world: &World, kind: &'static str, directory: &str) -> Self {
        let mut address = format!("{directory}/{kind}");
        let socket = match kind {
            "stream" => UnixListener::bind(&address).unwrap().into(),
            "datagram" => UnixDatagram::bind(&address).unwrap().into(),
            "abstract" => {
                let name = SocketAddr::from_abstract_name(&address).unwrap();
                UnixListener::bind_addr(&name).unwrap().into()
            }
            _ => {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                address = listener.local_addr().unwrap().port().to_string();
                listener.into()
            }
        };
        if world.exists(&address) {
            // So that file permissions are not what keeps the command out.
            world.give_to_caller(&address);
            world.chmod(&address, 0o777);
        }
        Self { kind, address, socket }
    }

    /// Whether a message from `run` arrives. The sender must agree with the listener on that.
    #[track_caller]
    fn is_reached_by(&self, run: Run<'_>) -> bool {
        let output = run.probe(&["send", self.kind, &self.address]).run();
        let mut fds = [PollFd::new(&self.socket, PollFlags::IN)];
        let reached = poll(&mut fds, Some(&Timespec::default())).unwrap() > 0;
        output.exited(if reached { 0 } else { 1 });
        reached
    }
}

fn host_sockets_are_unreachable(world: &World) {
    for kind in ["stream", "datagram", "abstract", "tcp"] {
        let listener = Listener::bind(world, kind, &world.outside(""));
        assert!(!listener.is_reached_by(world.exec(&[])), "{kind}");
        assert!(listener.is_reached_by(world.unconfined()), "{kind}");
    }
}

fn sockets_in_the_workspace_are_as_reported(world: &World) {
    let report = world.exec(&[]).command(&["true"]).report();
    let enforced = &report["enforced"];
    let scoped = enforced["landlock_abi"].as_u64().unwrap() >= 9;
    assert_eq!(enforced["host_sockets"], if scoped { "landlock" } else { "mounts" });

    for (kind, mode) in [("stream", "ro"), ("datagram", "ro"), ("stream", "rw")] {
        let listener = Listener::bind(world, kind, &world.mkdir(mode));
        let reached = listener.is_reached_by(world.exec(&["--workspace", mode]));
        assert_eq!(reached, !scoped, "{kind} in a {mode} workspace");
        assert!(listener.is_reached_by(world.unconfined()));
    }
}

fn socket_granted_by_name_is_reachable(world: &World) {
    for kind in ["stream", "datagram"] {
        let listener = Listener::bind(world, kind, &world.outside(""));
        assert!(listener.is_reached_by(world.exec(&["--rw", &listener.address])), "{kind}");
    }
}

fn loopback_is_the_only_interface(world: &World) {
    let routes = "tail -n +2 /proc/net/route; awk '$NF != \"lo\"' /proc/net/ipv6_route || true";
    let report = world.exec(&[]).sh(routes).report().ended("exited", 0);
    assert_eq!(report.stdout(), "");
    assert_eq!(report["enforced"]["network"], "none");
    world.exec(&[]).probe(&["talk-to-self", "tcp", "8080"]).succeeds();
}

fn sockets_inside_work(world: &World) {
    let in_home = format!("{}/socket", world.home);
    let cases = [
        ("abstract", "name"),
        ("stream", "/tmp/socket"),
        ("datagram", "/tmp/socket"),
        ("stream", &in_home),
        ("stream", "socket-in-workspace"),
    ];
    for (kind, address) in cases {
        world.exec(&["--workspace", "rw"]).probe(&["talk-to-self", kind, address]).succeeds();
    }
}
