//! The host's processes, sockets and IPC are in plain view, and out of reach.

use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use super::{TIER, exec};
use crate::harness::Caller::{Root, User};
use crate::harness::{Terminal, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(other_processes_cannot_be_signalled_or_changed).in_guests(&[User]),
        test!(no_socket_of_the_host_is_reached).in_guests(&[User]),
        test!(sockets_among_its_own_processes_work),
        test!(system_v_ipc_is_refused),
        test!(calls_share_a_home_and_signal_each_other).in_guests(&[Root]),
        test!(a_terminal_is_its_own),
        test!(explain_names_a_refused_read),
    ]
}

fn other_processes_cannot_be_signalled_or_changed(world: &World) {
    let bystander = world.unconfined().spawn_until_ready("echo ready; cat");
    // With this, root's command has the bystander's uid too.
    let run = |script: &str| exec(world, &["--workspace", "rw"]).sh(script);
    for change in ["kill -CONT", "prlimit --nofile=64:64 --pid", "renice -n 5 -p", "ionice -c 3 -p"]
    {
        run(&format!("{change} {}", bystander.pid())).fails_with("not permitted");
        run(&format!("sleep 9 & {change} $!")).succeeds();
    }
    run("kill -STOP $PPID").fails_with("not permitted");
    run("trap '' TERM; kill 0; kill -- -$$").succeeds();
    bystander.release().exited(0);
}

fn no_socket_of_the_host_is_reached(world: &World) {
    let (tcp, udp) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let (stream, datagram) = (world.path("stream"), world.path("datagram"));
    let abstract_name = SocketAddr::from_abstract_name(&world.workspace).unwrap();
    let _listeners = (
        UnixListener::bind(&stream).unwrap(),
        UnixDatagram::bind(&datagram).unwrap(),
        UnixListener::bind_addr(&abstract_name).unwrap(),
    );
    [&stream, &datagram].into_iter().for_each(|path| world.chmod(path, 0o777));
    for (kind, address) in [
        ("tcp-by-address", tcp.local_addr().unwrap().port().to_string()),
        ("udp", udp.local_addr().unwrap().port().to_string()),
        ("stream", stream),
        ("datagram", datagram),
        ("abstract", world.workspace.clone()),
    ] {
        let send = ["send", kind, &address];
        world.unconfined().probe(&send).succeeds();
        let report = exec(world, &["--workspace", "rw"]).probe(&send).report().ended("exited", 1);
        if kind == "tcp-by-address" {
            assert_eq!(report.denial("network", "an IP socket")["fix"], "--tier container");
        }
    }
}

fn sockets_among_its_own_processes_work(world: &World) {
    let pair = "socketpair(A, B, 1, 1, 0) or die; syswrite(A, 'x'); sysread(B, $_, 1); print";
    let report = exec(world, &[]).command(&["perl", "-e", pair]).report();
    assert_eq!(report.stdout(), "x");
    let talk = exec(world, &["--workspace", "none"]).probe(&["talk-to-self", "stream", "socket"]);
    let status = i32::from(report["enforced"]["host_sockets"] != "landlock");
    talk.run().exited(status);
}

fn system_v_ipc_is_refused(world: &World) {
    let create = ["ipcmk", "--shmem", "4096"];
    world.exec(&[]).command(&create).succeeds();
    let report = exec(world, &["--allow-syscall", "shmget"]).command(&create).report();
    assert_eq!(report.ended("exited", 1).denial("syscall", "shmget")["rule"], "tier");
}

fn calls_share_a_home_and_signal_each_other(world: &World) {
    let (_, canary) = world.canary();
    let named = world.start("shared", &TIER).started();
    named.exec(&[]).sh("sleep 300 & echo $! > ~/pid; chmod 600 ~/pid").succeeds();
    named.exec(&[]).sh("kill $(cat ~/pid)").succeeds();
    named.exec(&[]).command(&["cat", &canary]).fails_with("Permission denied");
    named.exec(&[]).sh(&format!("kill -CONT {}", named.supervisor())).fails_with("not permitted");
    named.exec(&["--timeout", "200ms"]).sh("sleep 300").report().ended("timed_out", 124);
    named.exec(&[]).sh("setsid sleep 300 &").succeeds();
    named.stop().succeeds();
    super::limits::all_sleepers_end(world);
}

fn a_terminal_is_its_own(world: &World) {
    let mut terminal = Terminal::open();
    let script = "test -t 0; echo one > /dev/tty; echo two > /dev/stderr; read x; echo got $x";
    let running = terminal.start(exec(world, &[]).sh(script));
    terminal.expect("one");
    terminal.expect("two");
    terminal.press("key\r");
    terminal.expect("got key");
    running.finish().exited(0);
}

fn explain_names_a_refused_read(world: &World) {
    let (_, canary) = world.canary();
    let read = || exec(world, &["--explain"]).command(&["cat", &canary]);
    let report = read().report().ended("exited", 1);
    read().fixed_by(report.denial("file", &canary)).succeeds();

    let report = exec(world, &["--explain"]).sh("echo x > new").report();
    assert_eq!(report.denial("file", &world.path("new"))["fix"], "--workspace rw");
}
