//! The command on gVisor's kernel: who it is, and what holds it.

use super::{TIER, exec};
use crate::harness::Caller::User;
use crate::harness::{Terminal, Test, World, eventually, status_field, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(command_has_the_plans_identity_and_no_hold_on_the_reaper),
        test!(capabilities_are_those_asked_for_or_refused).locally(&[User]),
        test!(filter_holds_and_a_profile_replaces_it).locally(&[User]),
        test!(process_limit_counts_the_commands_own),
        test!(memory_limit_allows_for_runsc_and_holds),
        test!(full_scratch_space_is_named).locally(&[User]),
        test!(control_c_ends_the_job_and_spares_the_shell).locally(&[User]),
        test!(background_outlives_its_call_but_not_a_time_out).locally(&[User]),
        test!(proxy_variables_reach_the_command_without_nftables).locally(&[User]),
    ]
}

fn command_has_the_plans_identity_and_no_hold_on_the_reaper(world: &World) {
    let script = "echo \"ids: $(id -u):$(id -g) $(ulimit -n) $(umask)\"
        cat /proc/self/status
        printf open:; for fd in $(seq 0 30); do [ ! -e /proc/$$/fd/$fd ] || printf ' %s' $fd; done; echo
        echo \"visible:\" /proc/[0-9]*
        sleep 9 & kill -KILL $!
        ! kill -KILL 1 && ! kill -STOP 1 && ! head -c 1 /proc/1/mem && exit 7";
    let run = exec(world, &["-u", "123:456", "--ulimit", "nofile=77", "--explain"]);
    let run = run.through(&["sh", "-c", "umask 027; exec \"$@\"", "sh"]);
    let report = run.sh(script).report().ended("exited", 7);
    let field = |name| status_field(report.stdout(), name);
    assert_eq!(field("ids"), "123:456 77 0027");
    assert_eq!([field("CapPrm"), field("CapBnd")], ["0000000000000000"; 2]);
    assert_eq!([field("Seccomp"), field("open")], ["2", "0 1 2"]);
    assert_eq!(field("visible"), "/proc/1 /proc/2");
    report.warned_of("--explain observes nothing");
}

fn capabilities_are_those_asked_for_or_refused(world: &World) {
    let run = exec(world, &["-u", "0", "--cap-add", "CHOWN"]);
    let status = run.command(&["cat", "/proc/self/status"]).works();
    assert_eq!(
        [status_field(&status, "CapEff"), status_field(&status, "CapBnd")],
        ["0000000000000001"; 2]
    );
    exec(world, &["--cap-add", "KILL"]).gets_refused(&["gvisor", "CAP_KILL"]);
}

fn filter_holds_and_a_profile_replaces_it(world: &World) {
    let profile = world.write(
        "profile.json",
        r#"{"defaultAction": "SCMP_ACT_LOG", "syscalls": [
            {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}"#,
    );
    let script = "for try in 'unshare -U true' 'dmesg -S' 'mkdir /tmp/a'; do
            $try >/dev/null 2>&1 && echo yes || echo no
        done";
    assert_eq!(exec(world, &[]).sh(script).works(), "no\nno\nyes\n");
    let option = format!("seccomp={profile}");
    assert_eq!(exec(world, &["--security-opt", &option]).sh(script).works(), "no\nyes\nno\n");
}

fn process_limit_counts_the_commands_own(world: &World) {
    let script = "for n in 2 3 4 5 6 7; do sleep 9 & echo $n; [ $n != 4 ] || sleep 0.3; done";
    let report = exec(world, &["--pids-limit", "5"]).sh(script).report();
    assert_eq!(report.stdout(), "2\n3\n4\n5\n", "{report}");
    report.hit_limit("pids", "--pids-limit");
}

fn memory_limit_allows_for_runsc_and_holds(world: &World) {
    let hog = |size: &str, then: &str| {
        let script = format!("dd if=/dev/zero bs={size} count=1 iflag=fullblock | {then}");
        exec(world, &["--memory", "64m"]).sh(&script).report()
    };
    hog("52M", "(head -c 1; sleep 0.2)").ended("exited", 0);
    let report = hog("200M", "sleep 20").ended("out_of_memory", 137);
    assert_eq!(report.hit_limit("memory", "--memory"), "--memory 128m");
    let run = exec(world, &["--memory", "16m", "--tmpfs", "/big:size=1g"]);
    let fill = "dd if=/dev/zero of=/big/file bs=1M count=100; sleep 20";
    run.sh(fill).report().ended("out_of_memory", 137);
}

fn full_scratch_space_is_named(world: &World) {
    let script = "cp /bin/true /tmp/true; cp /bin/true ~/true; ~/true; ! /tmp/true
        head -c 2M /dev/zero > /tmp/fill";
    let report = exec(world, &["--tmpfs", "/tmp:size=1m,noexec"]).sh(script).report();
    let errors = report["stderr"].as_str().unwrap();
    assert!(errors.contains("Permission denied") && errors.contains("No space"), "{report}");
    assert_eq!(report.denial("limit", "/tmp")["fix"], "--tmpfs /tmp:size=2m,noexec");
}

fn control_c_ends_the_job_and_spares_the_shell(world: &World) {
    let mut terminal = Terminal::open();
    let shell = ["env", "PS1=prompt> ", "bash", "--norc", "-i"];
    let running = terminal.start(exec(world, &[]).command(&shell));
    terminal.expect("prompt> ");
    terminal.press("sed s/ping/pong/\n");
    terminal.expect("pong/\n");
    terminal.press("ping\n");
    terminal.expect("pong\n");
    terminal.press("\x03");
    terminal.expect("prompt> ");
    terminal.press("exit $?\n");
    running.finish().exited(130);
}

fn background_outlives_its_call_but_not_a_time_out(world: &World) {
    let sandbox = world.start("box", TIER).started();
    let writer =
        "mkfifo /tmp/go; (read _ < /tmp/go; head -c 1M /dev/zero && touch /tmp/done; sleep 71) &";
    sandbox.exec(&[]).sh(writer).works();
    sandbox.exec(&[]).sh("echo > /tmp/go; until [ -e /tmp/done ]; do sleep 0.02; done").works();
    let stuck = sandbox.exec(&["--timeout", "1s"]).sh("(sleep 72 &); sleep 73");
    stuck.report().ended("timed_out", 124);
    eventually("the orphan has ended", || !sandbox.runs("sleep 72"));
    assert!(sandbox.runs("sleep 71"));
}

fn proxy_variables_reach_the_command_without_nftables(world: &World) {
    let run = exec(world, &["--network", "dns"]).through_probe(&["without-netfilter"]);
    let report = run.command(&["printenv", "https_proxy"]).report().ended("exited", 0);
    assert!(report.stdout().starts_with("http://127.0.0.1:"), "{report}");
    assert_eq!(report["enforced"]["gateway"], "proxy-variables");
}
