//! How a process is confined, as far as `/proc` shows it from outside.

use std::collections::BTreeSet;
use std::fs;

#[rustfmt::skip]
const STATUS: [&str; 12] = [
    "Uid", "Gid", "Groups", "CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "NoNewPrivs", "Seccomp", "SigBlk", "SigIgn",
];

pub struct Confinement {
    facts: BTreeSet<String>,
    /// Each mount point, with its options.
    mounts: BTreeSet<(String, String)>,
    /// It was killed during the reading, which then shows a process partly taken apart.
    was_killed: bool,
}

impl Confinement {
    /// `pid` is stopped by its tracer.
    pub fn of(pid: i32) -> Self {
        let read =
            |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let lines = |file, keep: &dyn Fn(&str) -> bool| {
            read(file).lines().filter(|line| keep(line)).map(str::to_owned).collect::<Vec<_>>()
        };
        let mut facts = BTreeSet::new();
        facts.extend(lines("status", &|line| STATUS.contains(&line.split(':').next().unwrap())));
        facts.extend(lines("limits", &|line| !line.contains("processes")));
        let own_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let moved = lines("cgroup", &|line| !own_cgroups.lines().any(|own| own == line));
        facts.insert(format!("{} cgroups", moved.len()));
        for kind in ["user", "mnt", "net", "pid", "ipc", "uts", "cgroup"] {
            let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok();
            facts.insert(format!("shares {kind}: {}", of(&pid.to_string()) == of("self")));
        }
        let session = |stat: String| Some(stat.rsplit(')').next()?.split(' ').nth(4)?.to_owned());
        let own_session = session(fs::read_to_string("/proc/self/stat").unwrap());
        facts.insert(format!("shares the session: {}", session(read("stat")) == own_session));
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        facts.extend(descriptors.map(|it| format!("descriptor {}", it.file_name().display())));
        let mount = |line: &str| {
            let mut fields = line.split(' ').skip(4).map(str::to_owned);
            fields.next().zip(fields.next())
        };
        let mounts = read("mountinfo").lines().filter_map(mount).collect();
        Self { facts, mounts, was_killed: !read("status").contains("(tracing stop)") }
    }

    /// What is different here, other than that a read-only view outside `protected` is missing.
    pub fn departures_from(&self, usual: &Self, protected: &str) -> Vec<String> {
        assert!(!usual.was_killed, "the run with no fault was not read whole");
        if self.was_killed {
            return Vec::new();
        }
        let restricts = |(point, _): &&(String, String)| {
            point.starts_with(protected) || point.starts_with("/proc/")
        };
        let missing = usual.mounts.difference(&self.mounts).filter(restricts);
        let mounts = missing.map(|it| format!("lacks {it:?}"));
        (mounts.chain(self.mounts.difference(&usual.mounts).map(|it| format!("has {it:?}"))))
            .chain(self.facts.difference(&usual.facts).cloned())
            .collect()
    }
}
