//! What the container tier's tests show of a command's process, on the tiers that hold it by other
//! means. A microVM runs the container tier itself.

use libc::{EBADF, ENOSYS, EPERM};

use crate::harness::Caller::{Root, User};
use crate::harness::{CANARY, Run, Test, World, status_field, test};
use crate::process::typed_by;
use crate::syscalls::{
    NAMESPACES_AND_MOUNTS, NODES_AND_SNAPSHOTS, SET_ID_MODES, SIDE_DOORS, TERMINAL_INJECTION,
    UNINSPECTABLE, errnos,
};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(filter_gives_the_same_answers).locally(&[User]),
        test!(callers_privileges_stay_out).locally(&[Root]),
        test!(root_only_system_files_stay_unreadable).locally(&[Root]),
        test!(read_only_reaches_nested_mounts).locally(&[User]).needs_root(),
        test!(descriptor_cannot_be_the_working_directory).locally(&[User]),
        test!(reaper_is_opaque).locally(&[User]),
        test!(callers_keys_stay_out).locally(&[User]),
        test!(caller_terminal_gets_no_input).locally(&[User]).needs_root(),
    ];
    tests.into_iter().map(|test| test.needs(&["runsc"])).collect()
}

fn on_each_tier(world: &World) -> [Run<'_>; 2] {
    ["process", "gvisor"].map(|tier| world.exec(&["--tier", tier]))
}

fn filter_gives_the_same_answers(world: &World) {
    let expected: [(&[&str], i32); 8] = [
        (SIDE_DOORS, EPERM),
        (NAMESPACES_AND_MOUNTS, EPERM),
        (TERMINAL_INJECTION, EPERM),
        (SET_ID_MODES, EPERM),
        (NODES_AND_SNAPSHOTS, EPERM),
        (UNINSPECTABLE, ENOSYS),
        (&["unknown"], ENOSYS),
        (&["ioctl-fionread", "fchmod-plain"], EBADF),
    ];
    let each = expected.iter().flat_map(|&(calls, errno)| calls.iter().map(move |&it| (it, errno)));
    let (calls, answers): (Vec<_>, Vec<_>) = each.unzip();
    for run in on_each_tier(world) {
        assert_eq!(errnos(run, &calls), answers, "{calls:?}");
    }
    #[cfg(target_arch = "x86_64")]
    for run in on_each_tier(world) {
        // It dies in the second call, with a status that depends on gVisor's version.
        let output = run.probe(&["call", "fchmod-plain", "getsid-x32"]).run();
        assert!(!output.status.success() && output.stdout == format!("{EBADF}\n"), "{output}");
    }
}

fn callers_privileges_stay_out(world: &World) {
    const FIELDS: [&str; 6] = ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "Groups"];
    let caller = ["setpriv", "--inh-caps", "+kill", "--ambient-caps", "+kill", "--groups", "44"];
    let held_by = |run: Run<'_>| {
        let status = run.through(&caller).command(&["cat", "/proc/self/status"]).succeeds();
        // An old gVisor has no ambient set.
        let is_held = |name: &&str| {
            status.contains(*name) && !status_field(&status, name).trim_matches('0').is_empty()
        };
        FIELDS.into_iter().filter(is_held).collect::<Vec<_>>()
    };
    for run in on_each_tier(world) {
        assert_eq!(held_by(run), [""; 0]);
    }
    assert_eq!(held_by(world.unconfined()), FIELDS);

    let [on_process_tier, _] = on_each_tier(world);
    let status = on_process_tier.command(&["cat", "/proc/self/status"]).succeeds();
    assert_eq!(status_field(&status, "NoNewPrivs"), "1");
}

fn root_only_system_files_stay_unreadable(world: &World) {
    let plant = format!(
        "mount -t tmpfs -o mode=755 none /usr/share; echo open > /usr/share/public
         printf {CANARY} > /usr/share/private; chmod 660 /usr/share/private"
    );
    for run in on_each_tier(world) {
        let read = ["cat", "/usr/share/private", "/usr/share/public"];
        assert_eq!(run.after_mounting(&plant).command(&read).run().exited(1).stdout, "open\n");
    }
}

fn read_only_reaches_nested_mounts(world: &World) {
    world.mkdir("nested");
    let mount = "mount -t tmpfs -o mode=777 none nested; echo mounted > nested/note";
    for (mode, status) in [("ro", 1), ("rw", 0)] {
        for run in on_each_tier(world) {
            let run = run.options(&["--workspace", mode]).after_mounting(mount);
            let output = run.sh("cat nested/note; touch nested/file").run().exited(status);
            assert_eq!(output.stdout, "mounted\n");
        }
    }
}

fn descriptor_cannot_be_the_working_directory(world: &World) {
    let (directory, _) = world.canary();
    let leak = format!("9<{directory}");
    for run in on_each_tier(world) {
        run.options(&["-w", "/proc/self/fd/9"]).redirected(&leak).gets_refused(&["/fd/9"]);
    }
    world.unconfined().redirected(&leak).sh("cd /proc/self/fd/9; ls canary").succeeds();
}

fn reaper_is_opaque(world: &World) {
    let script = r#"exec 2>/dev/null
        for file in mem exe; do true < /proc/$PPID/$file && echo "the reaper's $file"; done
        true < /proc/$$/exe && echo its own
        cat /proc/$PPID/environ /proc/$PPID/cmdline || true"#;
    for run in on_each_tier(world) {
        let seen = run.env("API_TOKEN", CANARY).sh(script).succeeds();
        assert!(seen.starts_with("its own\n") && !seen.contains(CANARY), "{seen}");
    }
}

fn callers_keys_stay_out(world: &World) {
    let profile = world.write("allow.json", r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#);
    let find_key = |run: Run<'_>| run.through_probe(&["with-key"]).probe(&["find-key"]).run();
    for run in on_each_tier(world) {
        find_key(run.options(&["--security-opt", &format!("seccomp={profile}")])).exited(1);
    }
    find_key(world.unconfined()).exited(0);
}

fn caller_terminal_gets_no_input(world: &World) {
    for run in on_each_tier(world) {
        assert_eq!(typed_by(run, false), 0);
    }
    assert_ne!(typed_by(world.unconfined().by(Root), true), 0);
}
