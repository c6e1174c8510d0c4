//! A container's `init` that is forked before its plan is made gives the same sandbox as any other.

use std::fs;
use std::io::{self, PipeWriter, Write as _};
use std::os::unix::fs::MetadataExt as _;

use rustix::fs::Mode;
use rustix::process::Signal;

use crate::harness::Caller::{Root, User};
use crate::harness::{
    Leftovers, Process, Run, Running, Test, World, descendants_of, eventually, status_field, test,
};

pub fn tests() -> Vec<Test> {
    vec![
        test!(it_gives_the_same_sandbox).in_guests(&[Root, User]),
        test!(it_becomes_the_sandbox).needs_root().in_guests(&[Root, User]),
        test!(it_ends_with_a_supervisor_that_is_still_planning).in_guests(&[Root, User]),
        test!(it_ends_when_the_plan_fails),
        test!(it_gives_way_when_the_host_mounts_meanwhile).locally(&[Root]).in_guests(&[Root]),
        test!(the_command_has_the_callers_cores).needs(&["taskset"]),
        test!(it_needs_no_right_to_choose_a_core).locally(&[Root]),
        test!(its_descriptors_do_not_pass_for_the_callers),
    ]
}

/// Planning stops at an env file, until the pipe that is returned has been closed.
fn hold_up(run: Run<'_>) -> (Running, PipeWriter) {
    let (reader, writer) = io::pipe().unwrap();
    rustix::fs::fchmod(&reader, Mode::from(0o666)).unwrap();
    let command = ["sh", "-c", "cat data/* 2>/dev/null; readlink /proc/self/ns/pid"];
    (run.options(&["--env-file", "/dev/stdin"]).command(&command).stdin(reader).spawn(), writer)
}

/// An `init` that has built its base.
fn waiting_init(running: &Running) -> Process {
    let has_base = |it: &Process| {
        let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", it.pid));
        let title = fs::read(format!("/proc/{}/cmdline", it.pid));
        title.is_ok_and(|it| it.starts_with(b"agentbox-init"))
            && mounts.is_ok_and(|it| it.contains(" /proc/sys "))
    };
    let mut found = None;
    eventually("an init waits", || {
        found = descendants_of(running.pid())
            .into_iter()
            .filter(has_base)
            .min_by_key(|it| it.pid.as_raw_pid());
        found.is_some()
    });
    found.unwrap()
}

fn it_gives_the_same_sandbox(world: &World) {
    world.write(".env", "TOKEN=made-up");
    let script = "cut -d' ' -f5,6 /proc/self/mountinfo | sort; cat .env /etc/passwd /etc/hosts; \
        find / /dev /etc -maxdepth 1 -printf '%p %y %m %U %l\\n' | sort; id; umask; hostname; env | sort; \
        grep -E '^(Cap|NoNewPrivs|Seccomp:|Sig[BI])' /proc/self/status; cut -d: -f3 /proc/self/cgroup; \
        cat /proc/self/limits; cut -d: -f1 /proc/net/dev";
    let outside = world.mkdir(&world.outside("shared"));
    for options in [&[][..], &["--workspace", "rw", "--ro", &outside, "-u", "7", "--hostname", "a"]]
    {
        let early = world.exec(options).sh(script).succeeds();
        assert!(early.contains("/proc/sys ro,"), "{early}");
        // A sandbox with a tracer is never forked early.
        assert_eq!(early, world.exec(options).options(&["--explain"]).sh(script).succeeds());
    }
}

fn it_becomes_the_sandbox(world: &World) {
    // In a mount namespace of its own, no mount comes or goes meanwhile.
    let (running, pipe) = hold_up(world.exec(&[]).after_mounting("true"));
    // Held open, so that no later namespace gets its number.
    let namespace = fs::File::open(format!("/proc/{}/ns/pid", waiting_init(&running).pid)).unwrap();
    let expected = format!("pid:[{}]\n", namespace.metadata().unwrap().ino());
    drop(pipe);
    assert_eq!(running.finish().exited(0).stdout, expected);
}

fn it_ends_with_a_supervisor_that_is_still_planning(world: &World) {
    let leftovers = Leftovers::from_now();
    let (running, _pipe) = hold_up(world.exec(&[]));
    let init = waiting_init(&running);
    assert!(!init.has_exited());
    running.signal(Signal::KILL);
    eventually("it has ended", || init.has_exited());
    running.finish();
    leftovers.assert_swept(world);
}

fn it_ends_when_the_plan_fails(world: &World) {
    let (running, mut pipe) = hold_up(world.exec(&[]));
    let init = waiting_init(&running);
    pipe.write_all(b"=no name\n").unwrap();
    drop(pipe);
    running.finish().refused(&["/dev/stdin"]);
    assert!(init.has_exited());
    assert_eq!(world.records(), [""; 0]);
}

fn it_gives_way_when_the_host_mounts_meanwhile(world: &World) {
    let data = world.mkdir("data");
    let (running, pipe) = hold_up(world.exec(&[]).after_mounting("true"));
    let init = waiting_init(&running);
    let mount = format!("mount -t tmpfs -o mode=755 late {data} && echo mounted late >{data}/file");
    let beside = ["nsenter", "--mount", "--target", &running.pid().to_string()];
    world.unconfined().through(&beside).sh(&mount).succeeds();
    drop(pipe);
    let inside = running.finish().exited(0).stdout;
    assert!(inside.starts_with("mounted late\n"), "{inside}");
    assert!(init.has_exited());
}

fn the_command_has_the_callers_cores(world: &World) {
    let cores = |run: Run| {
        let status = run.command(&["cat", "/proc/self/status"]).succeeds();
        status_field(&status, "Cpus_allowed_list").to_owned()
    };
    assert_eq!(cores(world.exec(&["--cpus", "1024"])), cores(world.unconfined()));
    let first = cores(world.unconfined()).split([',', '-']).next().unwrap().to_owned();
    assert_eq!(cores(world.exec(&["--cpus", "1024"]).through(&["taskset", "-c", &first])), first);
}

fn it_needs_no_right_to_choose_a_core(world: &World) {
    let call = libc::SYS_sched_setaffinity.to_string();
    world.exec(&[]).through_probe(&["without-syscall", &call]).command(&["true"]).succeeds();
}

fn its_descriptors_do_not_pass_for_the_callers(world: &World) {
    for fd in 3..=9 {
        let (number, path) = (fd.to_string(), format!("/dev/fd/{fd}"));
        for option in [["--lifeline-fd", &number], ["--env-file", &path], ["--audit-log", &path]] {
            let run = world.exec(&["--network", "dns"]).options(&option);
            run.redirected(&format!("{fd}<&-")).gets_refused(&["names no open descriptor"]);
        }
    }
    let passed = format!("4<{}", world.write("variables", "PASSED=yes"));
    let run = world.exec(&["--env-file", "/dev/fd/4"]).redirected(&passed);
    assert_eq!(run.command(&["printenv", "PASSED"]).succeeds(), "yes\n");
}
