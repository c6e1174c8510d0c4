//! Namespaces that are new, joined or shared, and what is set inside them.

use std::fs;

use serde_json::json;

use super::container::{Container, squeezed};
use super::{ROOT, root_in};
use crate::harness::Host::{PlainGuest, SystemdGuest};
use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(listed_namespaces_are_new),
        test!(unlisted_namespaces_are_shared).locally(ROOT),
        test!(namespaces_are_joined_by_path),
        test!(mount_namespace_is_joined_by_path).locally(ROOT),
        test!(path_must_be_a_namespace_of_that_type).locally(ROOT),
        test!(time_offsets_apply_to_exec_too),
        test!(cgroup_namespace_starts_at_the_container)
            .locally(ROOT)
            .in_guests(root_in(SystemdGuest)),
        test!(names_are_set),
        test!(loopback_is_up),
        test!(sysctls_are_set_inside),
        test!(settings_of_shared_namespaces_are_refused).locally(ROOT),
        test!(global_sysctls_are_refused).locally(&[]).in_guests(root_in(PlainGuest)),
        test!(net_devices_move_in).locally(ROOT).needs(&["ip"]),
    ]
}

/// Each kind's name in a configuration, and in `/proc`.
const KINDS: [(&str, &str); 7] = [
    ("pid", "pid"),
    ("network", "net"),
    ("ipc", "ipc"),
    ("uts", "uts"),
    ("cgroup", "cgroup"),
    ("time", "time"),
    ("mount", "mnt"),
];

fn namespace(process: impl ToString, name: &str) -> String {
    let link = fs::read_link(format!("/proc/{}/ns/{name}", process.to_string()));
    link.unwrap().display().to_string()
}

fn with_every_namespace(world: &World) -> Container<'_> {
    let mut container = Container::new(world);
    container.unshare("cgroup").unshare("time").launch();
    container
}

fn listed_namespaces_are_new(world: &World) {
    let container = with_every_namespace(world);
    let pid = container.pid();
    for (_, name) in KINDS {
        assert_ne!(namespace(pid, name), namespace("self", name));
    }
}

fn unlisted_namespaces_are_shared(world: &World) {
    let mut container = Container::new(world);
    container.set("linux.namespaces", json!([{"type": "mount"}])).launch();
    let pid = container.pid();
    for name in ["pid", "net", "ipc", "uts", "cgroup", "time", "user"] {
        assert_eq!(namespace(pid, name), namespace("self", name));
    }
}

fn namespaces_are_joined_by_path(world: &World) {
    let first = with_every_namespace(world);
    let (pid, mut second) = (first.pid(), Container::new(world));
    let mut kinds = KINDS[..6].to_vec();
    if namespace(pid, "user") != namespace("self", "user") {
        // Last in the list, though it must be joined first.
        kinds.push(("user", "user"));
        second.unset("linux.uidMappings").unset("linux.gidMappings");
    }
    for (kind, name) in &kinds {
        second.join(kind, &format!("/proc/{pid}/ns/{name}"));
    }
    second.launch();
    let joined = second.pid();
    for (_, name) in kinds {
        assert_eq!(namespace(joined, name), namespace(pid, name));
    }
    assert_ne!(namespace(joined, "mnt"), namespace(pid, "mnt"));
    second.exec(&[], "test $$ -gt 2").succeeds();
    second.destroy();
    assert_eq!(first.status(), "running");
}

fn mount_namespace_is_joined_by_path(world: &World) {
    let holder = world.unconfined().after_mounting(":").spawn_until_ready("echo ready; read end");
    let mut container = Container::new(world);
    container.write("marker", "inside\n");
    container.join("mount", &format!("/proc/{}/ns/mnt", holder.pid()));
    let expected = format!("{}\ninside\n", namespace(holder.pid(), "mnt"));
    assert_eq!(container.sh("readlink /proc/self/ns/mnt; cat /marker").succeeds(), expected);
}

fn path_must_be_a_namespace_of_that_type(world: &World) {
    let first = Container::running(world);
    let [ipc, uts] = ["ipc", "uts"].map(|name| format!("/proc/{}/ns/{name}", first.pid()));
    let mut second = Container::new(world);
    for path in [&ipc, &world.write("plain", ""), &world.path("absent"), "plain"] {
        second.join("uts", path).gets_refused(&["namespace"]);
    }
    second.join("uts", &uts).sh("true").succeeds();
}

fn time_offsets_apply_to_exec_too(world: &World) {
    const YEARS: u64 = 1_000_000_000;
    let mut container = Container::new(world);
    let offsets = json!({"boottime": {"secs": YEARS}, "monotonic": {"secs": 5, "nanosecs": 6}});
    container.set("linux.timeOffsets", offsets).gets_refused(&["timeOffsets"]);

    let uptime = |printed: String| printed.trim().parse::<u64>().unwrap();
    container.unshare("time").script("cut -d. -f1 /proc/uptime; exec sleep 300").launch();
    container.wait_for_output("\n");
    assert!(uptime(container.printed()) >= YEARS);
    assert!(uptime(container.exec(&[], "cut -d. -f1 /proc/uptime").succeeds()) >= YEARS);
    let offsets = container.exec(&[], "cat /proc/self/timens_offsets").succeeds();
    assert_eq!(squeezed(&offsets), format!("monotonic 5 6 boottime {YEARS} 0"));
}

fn cgroup_namespace_starts_at_the_container(world: &World) {
    let mut container = Container::new(world);
    container.set("linux.resources.pids.limit", 42);
    container.mount("sysfs", "/sys", &["ro"]).mount("cgroup", "/sys/fs/cgroup", &["ro"]);
    // On v1 each mount starts at the container's cgroup. On v2 it starts where the namespace does.
    let script = "cd /sys/fs/cgroup; cd pids 2>/dev/null || cd .$(cut -d: -f3 /proc/self/cgroup)
                  cat pids.max /proc/self/cgroup";
    let shared = container.sh(script).succeeds();
    assert!(shared.starts_with("42\n") && shared.contains(&container.id), "{shared}");

    let private = container.unshare("cgroup").run().succeeds();
    assert!(private.starts_with("42\n"), "{private}");
    assert!(private.lines().skip(1).all(|line| line.ends_with(":/")), "{private}");
}

fn names_are_set(world: &World) {
    let mut container = Container::new(world);
    container.set("hostname", "box").set("domainname", "example.test");
    let run = container.sh("cd /proc/sys/kernel; cat hostname domainname");
    assert_eq!(run.succeeds(), "box\nexample.test\n");
}

fn loopback_is_up(world: &World) {
    let addresses = Container::new(world).sh("ip -o -4 addr; ip -o link").succeeds();
    assert!(addresses.contains("127.0.0.1") && addresses.contains("LOOPBACK,UP"), "{addresses}");
}

fn sysctls_are_set_inside(world: &World) {
    let mut container = Container::new(world);
    let sysctls = json!({
        "net.ipv4.ip_default_ttl": "77",
        "net/ipv4/ip_local_port_range": "40000 40100",
        "kernel.msgmax": "4321",
        "fs.mqueue.msg_max": "12",
    });
    container.set("linux.sysctl", sysctls).set("linux.readonlyPaths", ["/proc/sys"]);
    let script = "cd /proc/sys
                  cat net/ipv4/ip_default_ttl net/ipv4/ip_local_port_range kernel/msgmax fs/mqueue/msg_max";
    assert_eq!(squeezed(&container.sh(script).succeeds()), "77 40000 40100 4321 12");
    container.set("linux.sysctl", json!({"net.absent": "1"})).gets_refused(&["net.absent"]);
}

fn settings_of_shared_namespaces_are_refused(world: &World) {
    // Throwaway namespaces stand for the host's, so that a missing refusal changes nothing.
    let host = ["unshare", "--net", "--ipc", "--uts"];
    for (kind, field, value, named) in [
        ("network", "linux.sysctl", json!({"net.ipv4.ip_default_ttl": "77"}), "ip_default_ttl"),
        ("ipc", "linux.sysctl", json!({"kernel.msgmax": "4321"}), "kernel.msgmax"),
        ("uts", "hostname", json!("box"), "hostname"),
        ("uts", "domainname", json!("box"), "domainname"),
    ] {
        let mut container = Container::new(world);
        container.set(field, value).sh("true").through(&host).succeeds();
        container.share(kind).run().through(&host).run().complained(&[named]);
        if kind == "network" {
            container
                .join(kind, "/proc/self/ns/net")
                .run()
                .through(&host)
                .run()
                .complained(&[named]);
        }
    }
}

/// Only in a guest, since a missing refusal would change the whole system.
fn global_sysctls_are_refused(world: &World) {
    let mut container = Container::new(world);
    for key in ["vm.swappiness", "net/../vm/swappiness"] {
        container.set("linux.sysctl", json!({key: "7"})).gets_refused(&[key]);
    }
    assert_ne!(world.read("/proc/sys/vm/swappiness"), "7\n");
}

fn net_devices_move_in(world: &World) {
    let mut container = Container::new(world);
    // The runtime runs in a network namespace of its own, which stands for the host's.
    let host = "ip link add outer type veth peer name peer; ip addr add 192.0.2.7/24 dev outer
                exec \"$@\"";
    let host = ["unshare", "--net", "sh", "-ec", host, "sh"];
    container.set("linux.netDevices", json!({"outer": {"name": "inner"}, "peer": {}}));
    let inside = container.sh("ip -o link; ip -o -4 addr show inner").through(&host).succeeds();
    assert!(inside.contains(": peer@") && inside.contains("192.0.2.7/24"), "{inside}");
    assert!(
        inside.lines().any(|link| link.contains(": inner@") && link.contains(",UP")),
        "{inside}"
    );

    container.set("linux.netDevices", json!({"absent": {}}));
    container.run().through(&host).run().complained(&["netDevices", "absent"]);
    container.set("linux.netDevices", json!({"outer": {}})).share("network");
    container.run().through(&host).run().complained(&["netDevices"]);
    container.assert_gone();
}
