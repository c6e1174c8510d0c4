//! containerd and its runc shim, driven by `ctr`.

use std::fs;

use libtest_mimic::Trial;

use crate::harness::{IMAGE, IMAGE_ARCHIVE, Node, Process, RUNTIME, eventually, named, trial};
use crate::workloads::*;

pub const SOCKET: &str = "/run/node/containerd.sock";

/// The CRI's namespace, so that one import of the image serves both kinds of test.
const CTR: &[&str] = &["ctr", "--address", SOCKET, "--namespace", "k8s.io"];

/// What the shim passes as `--root`.
pub const STATE: &str = "/run/containerd/runc/k8s.io";

const WITHOUT_CRI: &str = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']\n";

const ID: &str = "subject";

pub fn trials() -> Vec<Trial> {
    let tests = named![
        run_passes_streams_and_status,
        run_and_exec_get_a_terminal,
        exec_joins_the_container,
        ps_lists_every_process,
        pause_freezes_and_resume_thaws,
        kill_delivers_the_signal,
        metrics_show_the_limit,
        running_out_of_memory_is_an_event,
        delete_leaves_nothing_even_when_paused,
        a_missing_program_is_named,
        a_policy_narrows_the_container,
    ];
    let declare = |(name, body): (_, fn(&Containerd))| {
        let needs = &["containerd", "containerd-shim-runc-v2", "ctr"];
        trial(format!("containerd::{name}"), needs, move || {
            body(&Containerd::start(Node::start(), WITHOUT_CRI));
        })
    };
    tests.map(declare).into()
}

/// A running containerd that has the image.
pub struct Containerd {
    pub node: Node,
}

impl Containerd {
    pub fn start(mut node: Node, configuration: &str) -> Self {
        let file = "/run/node/containerd.toml";
        node.write(file, configuration);
        let daemon = ["containerd", "--config", file, "--address", SOCKET];
        node.serve(&daemon, &["test", "-S", SOCKET]);
        let containerd = Self { node };
        containerd.ctr(&["image", "import", IMAGE_ARCHIVE]).exited(0);
        containerd
    }

    fn ctr(&self, words: &[&str]) -> Process {
        self.node.run(&[CTR, words].concat())
    }

    fn run(&self, options: &[&str], script: &str) -> Process {
        self.ctr(&run(options, &["sh", "-c", script]))
    }

    fn start_service(&self, options: &[&str]) {
        self.run(&[&["--detach"], options].concat(), SERVICE).exited(0);
        self.ctr(&exec("await", &[], AWAIT_SERVICE)).exited(0);
    }

    fn has_status(&self, status: &str) -> bool {
        self.ctr(&["task", "list"]).output().ends_with(status)
    }

    #[track_caller]
    fn assert_runtime_did(&self, verbs: &[&str]) {
        self.node.assert_runtime_did(verbs, ID);
    }
}

fn run<'a>(options: &[&'a str], command: &[&'a str]) -> Vec<&'a str> {
    [&["run", "--runc-binary", RUNTIME, "--seccomp"], options, &[IMAGE, ID], command].concat()
}

fn exec<'a>(name: &'a str, options: &[&'a str], script: &'a str) -> Vec<&'a str> {
    [&["task", "exec", "--exec-id", name], options, &[ID, "sh", "-c", script]].concat()
}

fn run_passes_streams_and_status(engine: &Containerd) {
    check_streams(engine.run(&["--rm"], STREAMS));
    engine.assert_runtime_did(&["create", "start", "delete"]);
}

fn run_and_exec_get_a_terminal(engine: &Containerd) {
    let on_terminal = |words: &[&str]| engine.node.run_on_terminal(&[CTR, words].concat());
    check_dialogue(on_terminal(&run(&["--rm", "--tty"], &["sh", "-c", DIALOGUE])));
    engine.start_service(&[]);
    check_dialogue(on_terminal(&exec("dialogue", &["--tty"], DIALOGUE)));
    engine.assert_runtime_did(&["create", "exec"]);
}

fn exec_joins_the_container(engine: &Containerd) {
    engine.start_service(&[]);
    let visitor = engine.ctr(&exec("visitor", &["--user", "12"], VISITOR)).exited(5);
    assert_eq!(visitor.stdout(), VISITOR_OUTPUT);
    engine.assert_runtime_did(&["exec"]);
}

fn ps_lists_every_process(engine: &Containerd) {
    engine.start_service(&[]);
    let name = |row: &str| {
        let pid = row.split(' ').next().unwrap();
        fs::read_to_string(engine.node.path(&format!("/proc/{pid}/comm"))).unwrap_or_default()
    };
    // The service's `touch` may not have exited yet.
    eventually("the service's two processes are listed", || {
        let table = engine.ctr(&["task", "ps", ID]).output();
        let mut names: Vec<_> = table.lines().skip(1).map(name).collect();
        names.sort();
        names == ["sh\n", "sleep\n"]
    });
    engine.assert_runtime_did(&["ps"]);
}

fn pause_freezes_and_resume_thaws(engine: &Containerd) {
    engine.start_service(&[]);
    engine.ctr(&["task", "pause", ID]).exited(0);
    assert!(engine.node.is_frozen(ID));
    engine.ctr(&["task", "resume", ID]).exited(0);
    assert!(!engine.node.is_frozen(ID));
    engine.ctr(&exec("after", &[], "exit 3")).exited(3);
    engine.assert_runtime_did(&["pause", "resume"]);
}

fn kill_delivers_the_signal(engine: &Containerd) {
    engine.start_service(&[]);
    engine.ctr(&["task", "kill", "--signal", "TERM", ID]).exited(0);
    eventually("the task stops", || engine.has_status("STOPPED"));
    let client = engine.ctr(&["task", "delete", ID]).exited(0);
    assert!(client.stderr().contains("exit code 42"), "{client}");
    engine.assert_runtime_did(&["kill", "delete"]);
}

fn metrics_show_the_limit(engine: &Containerd) {
    engine.start_service(&["--memory-limit", MEMORY_LIMIT]);
    let table = engine.ctr(&["task", "metrics", ID]).output();
    // Each metric has one name on cgroup v1 and another on v2.
    let metric = |names: [&str; 2]| {
        let mut rows = table.lines().filter_map(|row| row.split_once(' '));
        rows.find(|(name, _)| names.contains(name)).expect(&table).1.trim()
    };
    assert_eq!(metric(["memory.limit_in_bytes", "memory.usage_limit"]), MEMORY_LIMIT);
    assert_ne!(metric(["memory.usage_in_bytes", "memory.usage"]), "0");
    assert_ne!(metric(["cpuacct.usage", "cpu.usage_usec"]), "0");
    assert_ne!(metric(["pids.current", "pids.current"]), "0");
    engine.assert_runtime_did(&["create"]);
}

fn running_out_of_memory_is_an_event(engine: &Containerd) {
    let mut events = engine.ctr(&["events"]);
    eventually("the subscription works", || {
        engine.ctr(&["namespace", "label", "k8s.io", "probe=1"]).exited(0);
        !events.stdout().is_empty()
    });
    // The container outlives the hog, since the shim drops an event whose cgroup has gone.
    engine.start_service(&["--memory-limit", MEMORY_LIMIT]);
    engine.ctr(&exec("hog", &[], HOG)).exited(137);
    events.expect(&format!(r#"/tasks/oom {{"container_id":"{ID}"}}"#));
    engine.assert_runtime_did(&["create", "exec"]);
}

fn delete_leaves_nothing_even_when_paused(engine: &Containerd) {
    engine.start_service(&[]);
    engine.ctr(&["task", "pause", ID]).exited(0);
    assert_ne!(engine.node.traces(STATE, ID), "");
    engine.ctr(&["task", "delete", "--force", ID]).exited(0);
    assert_eq!(engine.node.traces(STATE, ID), "");
    engine.assert_runtime_did(&["kill", "delete"]);
}

fn a_missing_program_is_named(engine: &Containerd) {
    let client = engine.ctr(&run(&["--rm"], &["/bin/absent"])).exited(1);
    for words in ["/bin/absent", "no such file or directory"] {
        assert!(client.stderr().contains(words), "{client}");
    }
    assert_eq!(engine.node.traces(STATE, ID), "");
    engine.assert_runtime_did(&["create"]);
}

fn a_policy_narrows_the_container(engine: &Containerd) {
    assert_eq!(engine.run(&["--rm"], WRITER).output(), "/tmp\n/etc");
    let annotation = format!("{POLICY_KEY}=default");
    assert_eq!(engine.run(&["--rm", "--annotation", &annotation], WRITER).output(), "/tmp");
    engine.assert_runtime_did(&["create"]);
}
