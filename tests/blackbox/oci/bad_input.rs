//! Bad ids, bundles and configurations: each is named, and leaves nothing behind.

use std::fs::{self, File};

use serde_json::{Value, json};

use super::ROOT;
use super::container::Container;
use crate::harness::Caller::User;
use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(bad_ids_touch_nothing),
        test!(bad_bundles_are_named),
        test!(missing_fields_are_named).locally(ROOT),
        test!(bad_process_fields_are_named).locally(ROOT),
        test!(bad_linux_fields_are_named).locally(ROOT),
        test!(bad_seccomp_fields_are_named).locally(&[User]),
        test!(unknown_keys_and_nulls_are_accepted),
    ]
}

/// Requires that each value, alone, is refused in a message that names the field's last key.
#[track_caller]
fn assert_each_is_named(world: &World, cases: &[(&str, Value)]) {
    let mut container = Container::new(world);
    container.sh("true").succeeds();
    let sound = container.config.clone();
    let mut unnamed = Vec::new();
    for (field, value) in cases {
        container.config = sound.clone();
        let output = container.set(field, value).create(&[]);
        let key = field.rsplit('.').next().unwrap();
        if output.status.code() != Some(1) || !output.stderr.contains(key) {
            unnamed.push(format!("{field} = {value}: {}: {}", output.status, output.stderr));
            container.destroy();
        }
        container.assert_gone();
    }
    assert!(unnamed.is_empty(), "{}", unnamed.join("\n"));
}

fn bad_ids_touch_nothing(world: &World) {
    let mut container = Container::new(world);
    container.script("true").unset("linux.cgroupsPath").save();
    let (_, canary) = world.canary();
    world.mkdir(&container.root);
    let long = "x".repeat(300);
    for id in ["", ".", "..", "../private", "a/b", "/", "a b", "a\nb", "é", &long] {
        let create = container.runtime(&["create", "--bundle", &container.bundle, id]);
        container.detached(create).complained(&["id"]);
        container.runtime(&["delete", "--force", id]).run();
        assert!(world.list(&container.root).is_empty() && world.exists(&canary), "{id:?}");
    }
    container.runtime(&["create"]).run().exited(1);
    container.id.push_str("_A+b.c");
    container.run().succeeds();
}

fn bad_bundles_are_named(world: &World) {
    let container = Container::new(world);
    let refused = |bundle: &str, words: &[&str]| {
        container.detached(container.verb(&["create", "--bundle", bundle])).complained(words);
        container.assert_gone();
    };
    refused("absent", &["absent"]);
    refused(&world.write("plain", ""), &["plain"]);
    refused(&container.bundle, &["config.json"]);

    let config = format!("{}/config.json", container.bundle);
    let (deep, trailing) = ("[".repeat(100_000), format!("{} x", container.config));
    for content in
        [b"", &b"{"[..], b"[]", b"null", b"\xff\xfe", deep.as_bytes(), trailing.as_bytes()]
    {
        world.write(&config, content);
        refused(&container.bundle, &["config.json"]);
    }
    File::create(&config).unwrap().set_len(17 << 20).unwrap();
    refused(&container.bundle, &["config.json", "16 MiB"]);
    fs::remove_file(&config).unwrap();
    world.symlink(&config, "/dev/zero");
    refused(&container.bundle, &["config.json"]);
    fs::remove_file(&config).unwrap();
    container.launch();
}

fn missing_fields_are_named(world: &World) {
    for field in ["ociVersion", "root", "root.path", "process.args", "process.cwd"] {
        let words: Vec<_> = field.split('.').collect();
        Container::new(world).unset(field).gets_refused(&words);
    }
}

fn bad_process_fields_are_named(world: &World) {
    let limit = |kind, soft| json!({"type": kind, "soft": soft, "hard": 100});
    let cases = [
        ("ociVersion", json!("2.0.0")),
        ("ociVersion", json!("one")),
        ("root.path", json!("absent")),
        ("root.path", json!("rootfs/bin/busybox")),
        ("root.readonly", json!("yes")),
        ("hostname", json!("x".repeat(65))),
        ("annotations", json!({"key": 1})),
        ("mounts", json!([{"type": "tmpfs"}])),
        ("mounts", json!([{"destination": "/mnt", "type": "bind"}])),
        ("mounts", json!([{"destination": "/a\0b", "type": "tmpfs", "source": "tmpfs"}])),
        ("hooks.prestart", json!([{"path": "relative"}])),
        ("hooks.poststop", json!([{"path": "/bin/true", "timeout": 0}])),
        ("process.args", json!([])),
        ("process.args", json!("true")),
        ("process.args", json!(["echo", "a\0b"])),
        ("process.env", json!(["PATH=/bin", "NO_VALUE"])),
        ("process.env", json!(["PATH=/bin", "A=\0"])),
        ("process.cwd", json!("relative")),
        ("process.user.uid", json!(-1)),
        // To the kernel this means "leave it as it is", which would be root.
        ("process.user.uid", json!(u32::MAX)),
        ("process.user.gid", json!(u32::MAX)),
        ("process.user.uid", json!(1_u64 << 32)),
        ("process.oomScoreAdj", json!(1001)),
        ("process.rlimits", json!([limit("RLIMIT_NOTHING", 1)])),
        ("process.rlimits", json!([limit("RLIMIT_NOFILE", 101)])),
        ("process.rlimits", json!([limit("RLIMIT_NOFILE", 50), limit("RLIMIT_NOFILE", 60)])),
        ("process.scheduler", json!({"policy": "SCHED_NOTHING"})),
        ("process.scheduler", json!({"policy": "SCHED_OTHER", "nice": 20})),
        ("process.ioPriority", json!({"class": "IOPRIO_CLASS_BE", "priority": 8})),
        ("process.execCPUAffinity", json!({"final": "3-1"})),
    ];
    assert_each_is_named(world, &cases);
}

fn bad_linux_fields_are_named(world: &World) {
    let cases = [
        ("linux.namespaces", json!([{"type": "mount"}, {"type": "nothing"}])),
        ("linux.namespaces", json!([{"type": "mount"}, {"type": "pid"}, {"type": "pid"}])),
        ("linux.devices", json!([{"path": "/dev/x", "type": "x", "major": 1, "minor": 3}])),
        ("linux.devices", json!([{"path": "/dev/x", "type": "c", "major": -1, "minor": 3}])),
        ("linux.maskedPaths", json!(["relative"])),
        ("linux.readonlyPaths", json!(["relative"])),
        ("linux.rootfsPropagation", json!("sideways")),
        ("linux.personality", json!({"domain": "SOLARIS"})),
        ("linux.memoryPolicy", json!({"mode": "MPOL_BIND", "nodes": "x"})),
        ("linux.cgroupsPath", json!("a\0b")),
        ("linux.resources.devices", json!([{"allow": true, "access": "rwx"}])),
        ("linux.resources.memory", json!({"limit": 64 << 20, "swap": 32 << 20})),
        ("linux.resources.cpu.cpus", json!("99999")),
        ("linux.resources.unified", json!({"../cgroup.nothing": "1"})),
        ("linux.resources.hugepageLimits", json!([{"pageSize": "../3MB", "limit": 1}])),
    ];
    assert_each_is_named(world, &cases);
}

fn bad_seccomp_fields_are_named(world: &World) {
    let with = |key: &str, value| json!({"defaultAction": "SCMP_ACT_ALLOW", key: value});
    let comparing = |index, op| {
        let args = json!([{"index": index, "op": op, "value": 0}]);
        with("syscalls", json!([{"names": ["getsid"], "action": "SCMP_ACT_ERRNO", "args": args}]))
    };
    let profiles = [
        json!({"defaultAction": "SCMP_ACT_NOTHING"}),
        with("architectures", json!(["SCMP_ARCH_NOTHING"])),
        with("flags", json!(["SECCOMP_FILTER_FLAG_NOTHING"])),
        with("syscalls", json!([{"names": ["getsid"], "action": "SCMP_ACT_NOTHING"}])),
        with(
            "syscalls",
            json!([{"names": ["getsid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 1 << 16}]),
        ),
        comparing(6, "SCMP_CMP_EQ"),
        comparing(0, "SCMP_CMP_NOTHING"),
    ];
    assert_each_is_named(world, &profiles.map(|profile| ("linux.seccomp", profile)));
}

fn unknown_keys_and_nulls_are_accepted(world: &World) {
    let mut container = Container::new(world);
    container.set("ociVersion", "1.0.2-dev").set("future", 1).set("linux.future", json!({"a": []}));
    // Go writes an empty list or map as null.
    for field in
        ["hooks", "annotations", "process.rlimits", "linux.sysctl", "linux.resources.devices"]
    {
        container.set(field, Value::Null);
    }
    assert_eq!(container.sh("echo ran").succeeds(), "ran\n");
}
