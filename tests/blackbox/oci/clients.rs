//! What engines rely on beyond the specification: the log, pid files, parentage and wording.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Stdio;

use serde_json::{Value, json};

use super::ROOT;
use super::container::{Container, IDLE};
use super::socket::Socket;
use crate::harness::Caller::User;
use crate::harness::{Run, Test, World, status_field, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(errors_reach_the_log_and_stderr),
        test!(warnings_stay_out_of_the_streams),
        test!(pid_files_name_children_of_the_subreaper),
        test!(unwritable_pid_file_leaves_nothing),
        test!(pidfd_socket_gets_the_process),
        test!(unknown_container_does_not_exist),
        test!(stopped_container_is_not_running),
        test!(bad_executable_fails_create),
        test!(global_flags_are_accepted),
        test!(rootless_state_is_in_the_runtime_directory).locally(&[User]),
        test!(state_of_root_ignores_the_environment).locally(ROOT),
        test!(spec_writes_a_config_that_runs),
        test!(features_are_listed).locally(&[User]),
        test!(checkpoint_is_out_of_scope).locally(&[User]),
    ]
}

fn entries(world: &World, log: &str) -> Vec<Value> {
    world.read(log).lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

fn errors_reach_the_log_and_stderr(world: &World) {
    let mut container = Container::new(world);
    let log = world.path("log.json");
    let logged = |container: &Container<'_>| {
        container.save();
        let words = ["--log", &log, "--log-format", "json", "run", "--bundle", &container.bundle];
        container.verb(&words).run()
    };
    logged(container.script("true")).exited(0);
    assert_eq!(fs::read_to_string(&log).unwrap_or_default(), "");

    container.set("process.args", ["/quoted\"and\nbroken"]);
    for count in 1..=2 {
        logged(&container).complained(&["no such file or directory"]);
        let entries = entries(world, &log);
        assert_eq!(entries.len(), count, "Podman reads the file as one object");
        let last = &entries[count - 1];
        assert_eq!(last["level"], "error");
        assert!(last["msg"].as_str().unwrap().contains("no such file or directory"), "{last}");
        humantime::parse_rfc3339(last["time"].as_str().unwrap()).unwrap();
    }

    container.verb(&["--log=log.txt", "--log-format=text", "start"]).run().exited(1);
    assert!(world.read("log.txt").contains("does not exist"));
    container.runtime(&["--log-format", "xml", "list"]).run().complained(&["xml"]);
}

fn warnings_stay_out_of_the_streams(world: &World) {
    let mut container = Container::new(world);
    assert_eq!(container.grant(&["CAP_OF_THE_FUTURE"]).sh("true").run().exited(0).stderr, "");
    container.globals = vec!["--debug"];
    container.run().run().exited(0).said(&["CAP_OF_THE_FUTURE"]);

    container.globals = vec!["--log", "log.json", "--log-format", "json"];
    assert_eq!(container.run().run().exited(0).stderr, "");
    let warning = &entries(world, "log.json")[0];
    assert_eq!(warning["level"], "warning");
    assert!(warning["msg"].as_str().unwrap().contains("CAP_OF_THE_FUTURE"), "{warning}");
}

fn pid_files_name_children_of_the_subreaper(world: &World) {
    let container = Container::new(world);
    let adopted = |run: Run<'_>, pid_file| {
        let shim = ["sh", "-ec", r#""$@" </dev/null >/dev/null 2>&1; echo ready; cat"#, "sh"];
        let mut shim =
            run.through_probe(&["as-subreaper"]).through(&shim).stdin(Stdio::piped()).spawn();
        shim.expect_line("ready");
        let pid: u64 = world.read(pid_file).parse().expect("digits, and no newline");
        let status = world.read(&format!("/proc/{pid}/status"));
        assert_eq!(status_field(&status, "PPid"), shim.pid().to_string());
        pid
    };
    let init = adopted(container.make("create", &["--pid-file", "init.pid"]), "init.pid");
    assert_eq!(init, container.pid());
    container.verb(&["start"]).succeeds();

    let exec = adopted(container.exec(&["--detach", "--pid-file=exec.pid"], IDLE), "exec.pid");
    assert!(exec != init && container.processes().contains(&exec));
}

fn unwritable_pid_file_leaves_nothing(world: &World) {
    let container = Container::new(world);
    container.create(&["--pid-file", "absent/pid"]).complained(&["absent"]);
    container.assert_gone();

    container.launch();
    let exec = container.exec(&["--detach", "--pid-file", "absent/pid"], IDLE);
    container.detached(exec).exited(255).said(&["absent"]);
    assert_eq!(container.processes(), [container.pid()]);
}

fn pidfd_socket_gets_the_process(world: &World) {
    let (container, socket) = (Container::new(world), Socket::listen(world, "pidfd"));
    let received_pid = || {
        let (_, pidfd) = socket.receive();
        let info = world.read(&format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()));
        status_field(&info, "Pid").to_owned()
    };
    container.create(&["--pidfd-socket", &socket.path]).exited(0);
    assert_eq!(received_pid(), container.pid().to_string());

    container.verb(&["start"]).succeeds();
    let flags = ["--detach", "--pid-file", "pid", "--pidfd-socket", &socket.path];
    container.detached(container.exec(&flags, IDLE)).exited(0);
    assert_eq!(received_pid(), world.read("pid"));
}

fn unknown_container_does_not_exist(world: &World) {
    let container = Container::new(world);
    for verb in ["start", "state", "kill", "delete", "ps", "pause", "resume", "events"] {
        container.verb(&[verb]).run().complained(&["does not exist"]);
    }
    container.verb(&["update", "--pids-limit", "9"]).run().complained(&["does not exist"]);
    container.exec(&[], "true").run().exited(255).said(&["does not exist"]);
    container.destroy();
}

fn stopped_container_is_not_running(world: &World) {
    let container = Container::running(world);
    container.stop();
    for signal in ["15", "9"] {
        container.verb(&["kill"]).command(&[signal]).run().complained(&["container not running"]);
    }
}

fn bad_executable_fails_create(world: &World) {
    let mut container = Container::new(world);
    container.write("plain", "");
    let cases = [
        ("/absent", "no such file or directory"),
        ("absent", "executable file not found in"),
        ("/plain", "permission denied"),
        ("/bin", "permission denied"),
    ];
    for (program, wording) in cases {
        container.set("process.args", [program]).gets_refused(&[program, wording]);
    }
    container.script(IDLE).launch();
    for (program, wording) in cases {
        container.verb(&["exec"]).command(&[program]).run().exited(255).said(&[program, wording]);
    }
}

fn global_flags_are_accepted(world: &World) {
    let mut container = Container::new(world);
    let version = container.runtime(&["--version"]).succeeds();
    assert!(
        version.starts_with("agentbox-oci version ") && version.contains("spec: 1.3"),
        "{version}"
    );

    let forced = if world.caller == User { "--rootless=true" } else { "--rootless=false" };
    for flags in [vec![forced], vec!["--rootless", "auto"], vec!["--debug", "--log", "log"]] {
        container.globals = flags;
        let output = container.sh("echo ran").run().exited(0);
        assert_eq!((&*output.stdout, &*output.stderr), ("ran\n", ""));
    }
    container.globals.clear();
    container.runtime(&["--rootless", "maybe", "list"]).run().complained(&["maybe"]);
    container.runtime(&["--frobnicate", "list"]).run().complained(&["frobnicate"]);
    container.runtime(&["frobnicate"]).run().complained(&["frobnicate"]);
}

fn rootless_state_is_in_the_runtime_directory(world: &World) {
    let mut container = Container::new(world);
    container.root = format!("{}/agentbox/oci", world.runtime_directory());
    let listed = || world.unconfined().command(&[&world.oci, "list", "-q"]).succeeds();
    assert_eq!(listed(), "");
    container.launch();
    assert_eq!(listed().trim(), container.id);
}

fn state_of_root_ignores_the_environment(world: &World) {
    let mut container = Container::new(world);
    let run = world.mkdir("run");
    container.root = format!("{run}/agentbox/oci");
    container.launch();
    let list = world.unconfined().after_mounting(&format!("mount --bind {run} /run"));
    assert_eq!(list.command(&[&world.oci, "list", "-q"]).succeeds().trim(), container.id);
}

fn spec_writes_a_config_that_runs(world: &World) {
    let mut container = Container::new(world);
    let spec = || {
        let rootless: &[&str] = if world.caller == User { &["--rootless"] } else { &[] };
        container.runtime(&["spec", "--bundle", &container.bundle]).command(rootless).run()
    };
    spec().exited(0);
    spec().complained(&["config.json", "exists"]);
    let written = world.read(&format!("{}/config.json", container.bundle));
    container.config = serde_json::from_str(&written).unwrap();
    assert_eq!(container.config["process"]["args"], json!(["sh"]));
    assert_eq!(container.set("process.terminal", false).sh("id -u; echo $$").succeeds(), "0\n1\n");
    container.sh("touch /file").fails_with("Read-only file system");
    container.assert_gone();
}

fn features_are_listed(world: &World) {
    let features = world.unconfined().command(&[&world.oci, "features"]).json();
    assert_eq!(features["ociVersionMin"], "1.0.0");
    assert!(features["ociVersionMax"].as_str().unwrap().starts_with("1.3"));
    assert_eq!(features["linux"]["mountExtensions"]["idmap"]["enabled"], true);
    assert_eq!(features["hooks"].as_array().unwrap().len(), 6);
    for (list, member) in [
        ("/mountOptions", "rro"),
        ("/linux/namespaces", "user"),
        ("/linux/namespaces", "time"),
        ("/linux/capabilities", "CAP_BPF"),
        ("/linux/seccomp/actions", "SCMP_ACT_NOTIFY"),
    ] {
        let members = features.pointer(list).and_then(Value::as_array).expect(list);
        assert!(members.contains(&json!(member)), "{list} lacks {member}");
    }
}

fn checkpoint_is_out_of_scope(world: &World) {
    let container = Container::running(world);
    for verb in ["checkpoint", "restore"] {
        container.verb(&[verb, "--image-path", "images"]).run().complained(&[verb, "out of scope"]);
    }
    assert_eq!(container.status(), "running");
}
