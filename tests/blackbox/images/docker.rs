//! Command lines written for `docker run`, and the flags that are refused.

use serde_json::json;

use super::BOTH;
use super::image::{ARCH, Image};
use crate::harness::{Run, Test, World, status_field};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(line_with_limits_and_a_writable_volume).locally(BOTH),
        user_test!(line_with_capabilities).locally(BOTH),
        user_test!(line_with_a_seccomp_profile).needs(&["gcc"]).locally(BOTH),
        user_test!(line_with_a_read_only_project).locally(BOTH),
        user_test!(harmless_flags_are_accepted),
        user_test!(mount_is_a_volume_or_a_tmpfs),
        user_test!(flags_that_undo_the_sandbox_are_refused),
    ]
}

/// Has a shell run `line` with `agentbox` for `docker`, and `command` for `CMD`. The only addition
/// is `--pull never`, so that no fault can lead to Docker Hub.
fn docker<'a>(world: &'a World, line: &str, command: &str) -> Run<'a> {
    let line =
        line.replace("docker run", r#"exec "$0" run --pull never"#).replace("CMD", r#""$1""#);
    world.unconfined().sh(&line).command(&[&world.agentbox, command])
}

fn line_with_limits_and_a_writable_volume(world: &World) {
    world.import(&Image::busybox(), "sandbox:latest");
    let directory = world.mkdir(&world.outside("dir"));
    let line = "docker run --rm --memory=512m --cpus=1 --pids-limit=100 \
        --security-opt=no-new-privileges --network=none --read-only --tmpfs /tmp:size=64m,noexec \
        -v /some/dir:/some/dir:rw sandbox:latest sh -c CMD";
    let line = line.replace("/some/dir", &directory);
    let run = |command: &str| docker(world, &line, command);

    let status = run(&format!("echo made > {directory}/file; cat /proc/self/status")).succeeds();
    assert_eq!(world.read(&format!("{directory}/file")), "made\n");
    assert_eq!(status_field(&status, "NoNewPrivs"), "1");
    let size = run("echo $(($(stat -f -c '%b * %S' /tmp) >> 20))").succeeds();
    assert_eq!(size, "64\n");
    run("cp /bin/busybox /tmp/true && /tmp/true").fails_with("Permission denied");
    run("touch /file").fails_with("Read-only");
    assert_eq!(run("grep -o '[a-z0-9]*:' /proc/net/dev").succeeds(), "lo:\n");
    run("for i in $(busybox seq 150); do sleep 60 & done").fails_with("can't fork");
}

fn line_with_capabilities(world: &World) {
    world.import(&Image::busybox(), "sandbox");
    let line = "docker run --rm --cap-drop=ALL --cap-add=DAC_OVERRIDE sandbox:latest sh -c CMD";
    let status = docker(world, line, "cat /proc/self/status").succeeds();
    assert_eq!(status_field(&status, "CapEff"), "0000000000000002");
    let read = "touch /tmp/shut; chmod 0 /tmp/shut; cat /tmp/shut";
    docker(world, line, read).succeeds();
    docker(world, &line.replace("--cap-add=DAC_OVERRIDE", ""), read)
        .fails_with("Permission denied");
}

fn line_with_a_seccomp_profile(world: &World) {
    world.write("bare.c", include_str!("../fixtures/bare.c"));
    world.on_host("mkdir root; gcc -static -nostartfiles -fno-stack-protector -o root/bare bare.c");
    world.image(&["import", "root", "sandbox:latest"]).succeeds();
    let allowing = |names: &[&str]| {
        let profile = json!({
            "defaultAction": "SCMP_ACT_KILL_PROCESS",
            "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}],
        });
        world.write("agent-seccomp.json", profile.to_string());
        let line = "docker run --rm --security-opt seccomp=agent-seccomp.json --stop-timeout=5 \
            sandbox:latest CMD";
        docker(world, line, "/bare")
    };
    assert_eq!(allowing(&["execve", "write", "exit_group"]).succeeds(), "bare\n");
    allowing(&["execve", "exit_group"]).run().exited(128 + libc::SIGSYS);
}

fn line_with_a_read_only_project(world: &World) {
    world.import(&Image::busybox(), "sandbox:latest");
    world.write("main.py", "");
    let line = r#"docker run --rm --read-only --tmpfs /tmp:size=64m -v /some/project:/workspace:ro \
        sandbox:latest sh -c "cd /workspace && ls""#;
    let line = line.replace("/some/project", &world.workspace);
    let output = docker(world, &line, "").run().exited(0);
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("main.py\n", ""));
    docker(world, &line.replace("&& ls", "&& rm main.py"), "").fails_with("Read-only");
}

fn harmless_flags_are_accepted(world: &World) {
    world.import(&Image::busybox(), "app");
    let line = format!(
        "docker run --rm --init --name job --label a=b -l c --hostname box --shm-size 8m \
         --platform linux/{ARCH} --net none -m 64m app sh -c CMD"
    );
    let script = "echo $(hostname) $(($(stat -f -c '%b * %S' /dev/shm) >> 20))";
    assert_eq!(docker(world, &line, script).succeeds(), "box 8\n");
    docker(world, &line.replace(ARCH, "s390x"), script).run().refused(&["s390x"]);
}

fn mount_is_a_volume_or_a_tmpfs(world: &World) {
    world.import(&Image::busybox(), "app");
    let shared = world.mkdir("shared");
    let touch = |mount: &str| world.run(&["--mount", mount], "app").sh("touch /m/file");
    touch(&format!("type=bind,source={shared},target=/m,readonly")).fails_with("Read-only");
    touch("type=tmpfs,destination=/m").works();
    assert_eq!(world.list("shared"), [""; 0]);
    touch(&format!("type=bind,src={shared},dst=/m")).works();
    assert_eq!(world.list("shared"), ["file"]);
    touch("type=volume,source=data,target=/m").run().refused(&["volume"]);
    touch(&format!("type=bind,source={shared}")).run().refused(&["--mount"]);
}

fn flags_that_undo_the_sandbox_are_refused(world: &World) {
    world.import(&Image::busybox(), "app");
    let markers = world.mkdir("markers");
    let run = |flags: &str| {
        let line = format!("docker run --rm {flags} -v {markers}:/markers app touch /markers/ran");
        docker(world, &line, "")
    };
    // The flags, and what the message must name: the flag, and an alternative if there is one.
    let cases: [(&str, &[&str]); 10] = [
        ("--privileged", &["--privileged", "--cap-add"]),
        ("--network=host", &["host", "--host-port"]),
        ("--net host", &["host", "--allow"]),
        ("--pid host", &["--pid"]),
        ("--ipc=host", &["--ipc"]),
        ("--userns=host", &["--userns"]),
        ("--device /dev/null", &["--device"]),
        ("--cap-add SYS_ADMIN", &["SYS_ADMIN"]),
        ("--security-opt seccomp=unconfined", &["unconfined"]),
        ("-v data:/data", &["data"]),
    ];
    for (flags, words) in cases {
        let output = run(flags).run();
        assert!(!output.stderr.contains("unexpected argument"), "no reason is given: {output}");
        output.refused(words);
    }
    assert_eq!(world.list("markers"), [""; 0]);
    run("").succeeds();
    assert_eq!(world.list("markers"), ["ran"]);
}
