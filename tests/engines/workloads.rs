//! Shell text that containers run under every engine, and what a test should see of it.

use crate::harness::Process;

/// Shows its PID and its input, writes to both streams, and exits with status 7.
pub const STREAMS: &str = r#"read -r line; echo "$$ $line"; echo complaint >&2; exit 7"#;

/// Waits for the window's size, which engines send after the start, and then for a line.
pub const DIALOGUE: &str = r#"
    until [ "$(stty size 2>&1)" = "31 97" ]; do sleep 0.05; done
    echo "on $(tty)" >/dev/tty
    read -r line; echo "heard $line"; exit 7"#;

/// Idles until SIGTERM, and then exits with status 42. It makes `/tmp/ready` first.
pub const SERVICE: &str = "trap 'exit 42' TERM; sleep 600 & touch /tmp/ready; wait";

/// For `exec`: returns once [`SERVICE`] has set its trap.
pub const AWAIT_SERVICE: &str = "until [ -e /tmp/ready ]; do sleep 0.05; done";

/// For `exec`: shows that it shares the files and processes of [`SERVICE`], as user 12.
pub const VISITOR: &str = "ls /tmp/ready; grep -c trap /proc/1/cmdline; id -u; exit 5";
pub const VISITOR_OUTPUT: &str = "/tmp/ready\n1\n12\n";

/// The memory limit of containers that have one, in bytes.
pub const MEMORY_LIMIT: &str = "67108864";

/// Fills a buffer of four times [`MEMORY_LIMIT`].
pub const HOG: &str = "exec dd if=/dev/zero of=/dev/null bs=256M count=1";

/// Names the directories that it can write to. The `default` policy leaves only `/tmp`.
pub const WRITER: &str = "for d in /tmp /etc; do if touch $d/new; then echo $d; fi; done";

pub const POLICY_KEY: &str = "io.agentbox.policy";

/// Checks a client that is attached to [`STREAMS`].
#[track_caller]
pub fn check_streams(mut client: Process) {
    client.send("hello\n");
    let client = client.exited(7);
    assert_eq!(client.stdout(), "1 hello\n", "{client}");
    assert!(client.stderr().contains("complaint\n"), "{client}");
}

/// Checks a client that is attached to [`DIALOGUE`] by a terminal.
#[track_caller]
pub fn check_dialogue(mut client: Process) {
    client.expect("on /dev/pts/0\n");
    client.send("hello\r");
    client.expect("heard hello\n");
    client.exited(7);
}
