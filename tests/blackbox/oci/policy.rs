//! The annotation that puts an agentbox policy on top of a container.

use serde_json::json;

use super::container::{Container, IDLE};
use super::root_in;
use super::seccomp::refusing_mkdir;
use crate::harness::Caller::User;
use crate::harness::Host::PlainGuest;
use crate::harness::{CANARY, Test, World, eventually, status_field, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(writes_are_narrowed_for_exec_too).in_guests(root_in(PlainGuest)),
        test!(system_calls_are_narrowed_for_exec_too),
        test!(installed_policy_grants_and_hides).needs_root(),
        test!(policy_never_widens).locally(&[User]).needs_root(),
        test!(time_limit_terminates_then_kills).needs_root(),
        test!(timekeeper_goes_with_the_container),
        test!(only_a_name_is_accepted),
        test!(kernel_without_landlock_refuses),
    ]
}

const DENIED: &str = "Permission denied";

fn annotate(container: &mut Container<'_>, name: &str) {
    container.set("annotations", json!({"io.agentbox.policy": name}));
}

/// A container under a policy in `/etc/agentbox/policies`.
fn under<'w>(world: &'w World, policy: &str) -> Container<'w> {
    let mut container = Container::new(world);
    container
        .with_host_files(&[("agentbox/policies/site.toml", &format!("version = 1\n{policy}"))]);
    annotate(&mut container, "site");
    container
}

fn writes_are_narrowed_for_exec_too(world: &World) {
    let mut container = Container::new(world);
    container.mount("tmpfs", "/tmp", &[]).sh("touch /file").succeeds();
    annotate(&mut container, "dev");
    container.script(&format!("touch /other 2>&1 || {IDLE}")).launch();
    container.wait_for_output(DENIED);
    container.exec(&[], "touch /tmp/file; echo >/dev/null; cat /file").succeeds();
    container.exec(&[], "rm /file").fails_with(DENIED);
}

fn system_calls_are_narrowed_for_exec_too(world: &World) {
    let calls = "probe call keyctl unshare-mount getsid";
    let mut container = Container::new(world);
    container.with_probe().grant(&["CAP_SYS_ADMIN"]);
    let errnos = |list: [i32; 3]| list.map(|errno| format!("{errno}\n")).concat();
    assert_eq!(
        container.sh(calls).succeeds(),
        errnos([libc::EOPNOTSUPP, libc::EINVAL, libc::ESRCH])
    );

    annotate(&mut container, "default");
    let narrowed = errnos([libc::EPERM, libc::EPERM, libc::ESRCH]);
    assert_eq!(container.run().succeeds(), narrowed);
    container.script(IDLE).launch();
    assert_eq!(container.exec(&[], calls).succeeds(), narrowed);

    let mut process = container.config["process"].clone();
    process["args"] = json!(["cat", "/proc/self/status"]);
    process["noNewPrivileges"] = json!(false);
    let status =
        container.verb(&["exec", "-p", &world.write("process", process.to_string())]).succeeds();
    assert_eq!(["NoNewPrivs", "Seccomp"].map(|name| status_field(&status, name)), ["1", "2"]);
}

fn installed_policy_grants_and_hides(world: &World) {
    let policy = "[filesystem]\nworkspace = 'rw'\nwrite = ['/data']\nhide = ['/secret']";
    let mut container = under(world, policy);
    container.write("data/file", "");
    container.write("secret", CANARY);
    container.sh("touch here").fails_with(DENIED);
    container.set("process.cwd", "/work");
    assert_eq!(container.sh("touch here /data/new; cat /secret 2>/dev/null || :").succeeds(), "");
    container.sh("touch /elsewhere").fails_with(DENIED);

    // The working directory of a later process is no new grant.
    container.script(IDLE).launch();
    container.exec(&[], "touch again").succeeds();
    container.exec(&["--cwd", "/bin"], "touch here").fails_with(DENIED);
}

fn policy_never_widens(world: &World) {
    let (directory, canary) = world.canary();
    let policy = format!(
        "[filesystem]\nwrite = ['/data', '{directory}']\n\
         [process]\ncap_add = ['CHOWN']\nallow_syscalls = ['uname']\nenv = ['EXTRA=1']"
    );
    let mut container = under(world, &policy);
    container.write("data/file", "");
    container.sh("touch /data/new").succeeds();
    container.set("root.readonly", true).run().fails_with("Read-only file system");
    container.sh(&format!("cat {canary}")).fails_with("No such file");
    let status = container.sh("test -z \"$EXTRA\"; cat /proc/self/status").succeeds();
    assert_eq!(status_field(&status, "CapBnd"), "0000000000000000");

    container.set("linux.seccomp", refusing_mkdir(libc::EMLINK));
    container.sh("mkdir /data/directory").fails_with("Too many links");
}

fn time_limit_terminates_then_kills(world: &World) {
    let mut container = under(world, "[limits]\ntimeout = '1s'\nstop_timeout = '500ms'");
    let script = "trap 'echo term' TERM; sleep 300 & while :; do wait || :; done";
    container.script(script).create(&[]).exited(0);

    // By the time that another container has used up the same limit, this one's has not begun.
    let mut other = under(world, "[limits]\ntimeout = '1s'\nstop_timeout = '500ms'");
    assert_eq!(other.sh(script).run().exited(137).stdout, "term\n");
    other.assert_gone();
    assert_eq!(container.status(), "created");

    container.verb(&["start"]).succeeds();
    container.wait_until_stopped();
    assert_eq!(container.printed(), "term\n");
}

fn timekeeper_goes_with_the_container(world: &World) {
    let mut container = Container::new(world);
    annotate(&mut container, "dev");
    container.launch();
    assert_eq!(container.processes().len(), 2);
    container.stop();
    eventually("the timekeeper exits", || container.processes().is_empty());
}

fn only_a_name_is_accepted(world: &World) {
    let mut container = Container::new(world);
    let file = world.write("mine.toml", "version = 1");
    world.write(&world.in_home(".config/agentbox/policies/personal.toml"), "version = 1");
    for name in [&file, "mine.toml", "../mine", "personal", ""] {
        annotate(&mut container, name);
        container.gets_refused(&["io.agentbox.policy"]);
    }
    annotate(&mut container, "untrusted");
    container.sh("true").succeeds();
}

fn kernel_without_landlock_refuses(world: &World) {
    let mut container = Container::new(world);
    let without = ["without-syscall", &libc::SYS_landlock_create_ruleset.to_string()];
    container.sh("echo ran").through_probe(&without).succeeds();
    annotate(&mut container, "default");
    let output = container.run().through_probe(&without).run();
    assert_eq!(output.stdout, "");
    output.complained(&["Landlock"]);
    container.assert_gone();
}
