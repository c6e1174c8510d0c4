//! What the command's process inherits, and what it can learn of or do to other processes.

use rustix::io::ioctl_fionread;

use crate::harness::Caller::{Root, User};
use crate::harness::{
    CANARY, Run, Terminal, Test, World, confined_processes_in, status_field, test,
};

pub fn tests() -> Vec<Test> {
    vec![
        test!(every_namespace_is_new).in_guests(&[Root, User]),
        test!(host_processes_are_out_of_reach),
        test!(no_privilege_is_left).in_guests(&[Root, User]),
        test!(added_capability_is_the_only_one),
        test!(root_passes_on_neither_its_ids_nor_its_groups).locally(&[Root]),
        test!(only_stdio_is_inherited).in_guests(&[User]),
        test!(descriptor_cannot_be_the_working_directory),
        test!(runtime_binary_is_out_of_reach),
        test!(init_is_opaque),
        test!(caller_environment_is_in_no_process),
        test!(session_keyring_is_fresh),
        test!(caller_terminal_gets_no_input).needs_root(),
        test!(signal_state_is_reset),
    ]
}

const CAPABILITY_SETS: [&str; 5] = ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"];

fn status_of(run: Run<'_>) -> String {
    run.command(&["cat", "/proc/self/status"]).succeeds()
}

fn mask(status: &str, name: &str) -> u64 {
    u64::from_str_radix(status_field(status, name), 16).unwrap()
}

fn every_namespace_is_new(world: &World) {
    let script = "cd /proc/self/ns; readlink user mnt net pid ipc uts cgroup";
    let outside = world.unconfined().sh(script).succeeds();
    let inside = world.exec(&[]).sh(script).succeeds();
    assert_eq!(inside.lines().count(), 7);
    for (inner, outer) in inside.lines().zip(outside.lines()) {
        assert_ne!(inner, outer);
    }
}

fn host_processes_are_out_of_reach(world: &World) {
    let bystander = world.unconfined().spawn_until_ready("echo ready; cat");
    let signal = format!("kill -0 {}", bystander.pid());
    world.exec(&[]).sh(&signal).fails_with("No such process");
    world.unconfined().sh(&signal).succeeds();

    let visible = world.exec(&[]).sh("echo /proc/[0-9]*").succeeds();
    assert!(visible.split(' ').count() <= 2, "more than init and the shell: {visible}");
}

fn no_privilege_is_left(world: &World) {
    // Uid 0 would regain capabilities at exec from any set that was left.
    for options in [&[][..], &["-u", "0"]] {
        let status = status_of(world.exec(options));
        for set in CAPABILITY_SETS {
            assert_eq!(mask(&status, set), 0, "{set} with {options:?}");
        }
        assert_eq!(status_field(&status, "NoNewPrivs"), "1");
        assert_eq!(status_field(&status, "Seccomp"), "2");
    }
}

fn added_capability_is_the_only_one(world: &World) {
    const NET_BIND_SERVICE: u64 = 1 << 10;
    for name in ["NET_BIND_SERVICE", "cap_net_bind_service"] {
        let status = status_of(world.exec(&["--cap-add", name]));
        assert_eq!(mask(&status, "CapEff"), NET_BIND_SERVICE);
        for set in CAPABILITY_SETS {
            assert_eq!(mask(&status, set) & !NET_BIND_SERVICE, 0, "{set}");
        }
    }

    let read_locked = "cd /tmp; echo x > file; chmod 0 file; cat file";
    world.exec(&[]).sh(read_locked).fails_with("Permission denied");
    world.exec(&["--cap-add", "DAC_OVERRIDE"]).sh(read_locked).succeeds();
}

fn root_passes_on_neither_its_ids_nor_its_groups(world: &World) {
    let run = world.exec(&["-u", "0"]).through(&["setpriv", "--groups", "0,4242"]);
    let running = run.spawn_until_ready("echo ready; read _ || true");
    let inside: Vec<_> = confined_processes_in(&world.workspace)
        .into_iter()
        .map(|pid| world.read(&format!("/proc/{pid}/status")))
        .collect();
    running.release().exited(0);

    assert!(!inside.is_empty());
    for status in inside {
        assert_eq!(status_field(&status, "Groups"), "");
        for ids in [status_field(&status, "Uid"), status_field(&status, "Gid")] {
            assert!(ids.split('\t').all(|id| id != "0"), "{status}");
        }
    }
}

fn only_stdio_is_inherited(world: &World) {
    let (directory, canary) = world.canary();
    let leaks = format!("3<{canary} 9<{directory}");
    let list = |run: Run<'_>| run.redirected(&leaks).sh("ls /proc/$$/fd; true").succeeds();
    assert_eq!(list(world.exec(&[])), "0\n1\n2\n");
    assert!(list(world.unconfined()).contains("9\n"));
}

fn descriptor_cannot_be_the_working_directory(world: &World) {
    let (directory, _) = world.canary();
    let leak = format!("9<{directory}");
    // The low numbers are whatever agentbox itself holds open during set-up.
    for fd in 3..=12 {
        let path = format!("/proc/self/fd/{fd}");
        world.exec(&["-w", &path]).redirected(&leak).gets_refused(&[&path]);
    }
    world.symlink("link", "/proc/self/fd/9");
    world.exec(&["-w", &world.path("link")]).redirected(&leak).gets_refused(&["link"]);
    world.unconfined().redirected(&leak).sh("cd link; ls canary").succeeds();
}

fn runtime_binary_is_out_of_reach(world: &World) {
    let read = |pid| world.exec(&["-u", "0"]).sh(&format!("head -c 4 /proc/{pid}/exe || true"));
    assert_eq!(read("1").succeeds(), "");
    assert_eq!(read("$$").succeeds(), "\x7fELF");

    // Until exec, /proc/self/exe is agentbox. Running it would leave a readable handle inside.
    world.chmod(&world.write("script", "#!/proc/self/exe --version\n"), 0o755);
    for command in [&["/proc/self/exe", "--version"][..], &["./script"]] {
        let output = world.exec(&[]).command(command).run();
        assert!(matches!(output.status.code(), Some(125..=127)), "{output}");
        assert_eq!(output.stdout, "");
    }
}

fn init_is_opaque(world: &World) {
    let readable = |pid| {
        let script = format!(
            "exec 2>/dev/null
             for link in fd/0 fd/3 cwd root exe; do readlink /proc/{pid}/$link >&2 && echo $link; done
             for file in environ maps mem; do true < /proc/{pid}/$file && echo $file; done
             true"
        );
        world.exec(&["-u", "0", "--cap-add", "DAC_OVERRIDE"]).sh(&script).succeeds()
    };
    assert_eq!(readable("1"), "");
    assert!(readable("$$").starts_with("fd/0\ncwd\nroot\nexe\nenviron\nmaps\n"));
}

fn caller_environment_is_in_no_process(world: &World) {
    let dump = |options: &[&str]| {
        let script = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null || true";
        world.exec(options).env("API_TOKEN", CANARY).sh(script).succeeds()
    };
    assert!(!dump(&[]).contains(CANARY));
    assert!(dump(&["-e", "API_TOKEN"]).contains(CANARY));
}

fn session_keyring_is_fresh(world: &World) {
    // The default filter refuses keyctl, which would hide an inherited keyring from this test.
    let profile = world.write("allow.json", r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#);
    let find_key = |run: Run<'_>| run.through_probe(&["with-key"]).probe(&["find-key"]).run();
    let inside = find_key(world.exec(&["--security-opt", &format!("seccomp={profile}")]));
    assert!(inside.stderr.contains("key not available"), "{inside}");
    find_key(world.unconfined()).exited(0);
}

/// How many bytes the probe puts into the terminal that controls the caller of `run`.
#[track_caller]
pub fn typed_by(run: Run<'_>, finds_terminal: bool) -> u64 {
    let terminal = Terminal::open();
    // The terminal ends up as stderr only, since agentbox would consume what appears on stdin.
    // It is hung up when the session ends, so count its input while that lasts.
    let run = run.stdin(terminal.device()).in_new_session();
    let then_wait = ["sh", "-c", r#""$@" 2>&0 </dev/null; exec sleep 60"#, "sh"];
    let mut running = run.through(&then_wait).probe(&["type-into-terminal"]).spawn();
    running.expect_line(&format!("controlling terminal: {finds_terminal}"));
    ioctl_fionread(terminal.device()).unwrap()
}

fn caller_terminal_gets_no_input(world: &World) {
    assert_eq!(typed_by(world.exec(&[]), false), 0);
    assert_ne!(typed_by(world.unconfined().by(Root), true), 0);
}

fn signal_state_is_reset(world: &World) {
    let hostile = ["env", "--ignore-signal=CHLD,PIPE,TERM,HUP", "--block-signal=CHLD,INT,USR1"];
    let inside = status_of(world.exec(&[]).through(&hostile));
    let outside = status_of(world.unconfined().through(&hostile));
    for field in ["SigIgn", "SigBlk"] {
        assert_eq!(mask(&inside, field), 0, "{field}");
        assert_ne!(mask(&outside, field), 0, "{field}");
    }
    world.exec(&[]).through(&hostile).sh("exit 7").run().exited(7);
}
