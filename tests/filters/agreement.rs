//! Runs each filter, as it is put together for a run, on every call, beside its model.

use std::{collections::BTreeSet, process::Command};

use agentbox_core::{
    plan::{AllowedCall, Seccomp, filter::Filter},
    seccomp::{
        self, Duties, Extras, Gaps, Openat2, Program,
        bpf::{Instruction, JUMP_IF_ANY_SET, JUMP_IF_EQUAL, RETURN},
        interpreter::{Call, NATIVE_ARCH, run},
        names,
    },
};
use agentbox_oci::seccomp::{Loadable, prepare};
use libc::{SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP, SECCOMP_RET_USER_NOTIF};
use serde_json::json;

use crate::{
    TOKEN, from_json,
    model::{ALLOW, KILL, REFUSE, Rules, Source, UNSUPPORTED, X32, errno, has, is, when},
};

const I386: u32 = 0x4000_0003;
const ARM: u32 = 0x4000_0028;
const UNKNOWN_ARCH: u32 = 0xc000_1234;

/// Beyond every call of any architecture that has ours, and x32's own from 512 on.
const NUMBERS: u32 = 600;

fn equals(argument: u64, value: u64) -> bool {
    argument == value
}

/// Every number on every ABI, with each combination of the edges that `rules` give its arguments.
///
/// A program only ever compares the number with its constants. So with those and their neighbours,
/// every one of the 2³² numbers is in a run that fares alike and has both its ends here.
fn calls(program: &Program, rules: &[&Rules]) -> Vec<Call> {
    let jumps = program.instructions().iter().filter(|it| it.holds(0).is_some());
    let constants = jumps.map(|jump| jump.operand).chain([0, X32]);
    let numbers: BTreeSet<_> = (0..NUMBERS)
        .flat_map(|number| [number, number | X32])
        .chain(constants.flat_map(|it| [it.wrapping_sub(1), it, it.wrapping_add(1)]))
        .collect();
    let mut calls = Vec::new();
    for &number in &numbers {
        let mut edges = <[BTreeSet<u64>; 6]>::default();
        rules.iter().for_each(|rules| rules.add_edges(number, &mut edges));
        let mut cases = vec![[0; 6], [u64::MAX; 6]];
        for (index, values) in edges.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            let with = |mut case: [u64; 6], value| {
                case[index] = value;
                case
            };
            let each = |case| values.iter().map(move |&value| with(case, value));
            cases = cases.into_iter().flat_map(each).collect();
        }
        calls.extend(cases.iter().map(|&arguments| Call { arch: NATIVE_ARCH, number, arguments }));
    }
    for arch in [I386, ARM, UNKNOWN_ARCH] {
        // With the flag that asks `seccomp` for a listener, and the launcher's token.
        let arguments = [1, 8, 1, 0, TOKEN[0], TOKEN[1]];
        calls.extend(numbers.iter().map(|&number| Call { arch, number, arguments }));
    }
    calls
}

#[track_caller]
fn assert_agrees(program: &Program, rules: &[&Rules], expected: impl Fn(&Call) -> u32) {
    for call in calls(program, rules) {
        assert_eq!(run(program, &call), Some(expected(&call)), "{call:x?}");
    }
}

fn with_token(calls: &str) -> Rules {
    let mut rules = Rules::default();
    rules.add(calls, &[when(4, equals, &TOKEN[..1]), when(5, equals, &TOKEN[1..])], ALLOW);
    rules
}

/// What loading a filter with a listener changes.
struct Listening {
    no_second: Rules,
    heard: Rules,
}

impl Listening {
    fn new(extras: &Extras) -> Self {
        let (mut no_second, mut heard) = (Rules::default(), Rules::default());
        no_second
            .add("seccomp", &[when(1, has, &[8]), when(2, equals, &[0])], errno(libc::EFAULT))
            .add("seccomp", &[when(1, has, &[8])], errno(libc::EBUSY))
            .add("clone3", &[], UNSUPPORTED);
        if extras.notifies_renames {
            heard.add("rename renameat renameat2", &[], SECCOMP_RET_USER_NOTIF);
        }
        if extras.notifies_allocations {
            heard.add("fallocate", &[], SECCOMP_RET_USER_NOTIF);
        }
        if extras.openat2 == Openat2::Emulated {
            heard.add("landlock_restrict_self", &[], SECCOMP_RET_USER_NOTIF);
        }
        Self { no_second, heard }
    }

    fn answer(&self, call: &Call, without: u32) -> u32 {
        self.no_second.native_answer(call).unwrap_or(match without {
            REFUSE | UNSUPPORTED => SECCOMP_RET_USER_NOTIF,
            ALLOW => self.heard.answer(call).unwrap_or(ALLOW),
            other => other,
        })
    }
}

/// Checks both forms in which a command gets `plain`.
#[track_caller]
fn assert_both_forms_agree(
    plain: Program,
    extras: &Extras,
    rules: &[&Rules],
    expected: impl Fn(&Call) -> u32,
) {
    let (notifying, listening) =
        (seccomp::with_listener(plain.clone(), extras), Listening::new(extras));
    for call in calls(&notifying, &[rules, &[&listening.no_second, &listening.heard]].concat()) {
        let without = expected(&call);
        let answers = [without, listening.answer(&call, without)].map(Some);
        assert_eq!([run(&plain, &call), run(&notifying, &call)], answers, "{call:x?}");
    }
}

/// What the process tier refuses where Landlock cannot.
fn stopgaps(gaps: Gaps) -> Rules {
    let mut rules = Rules::default();
    let for_ioctl_alone = |index| [when(index, |it, mode| it & 3 == mode, &[3])];
    rules.add("open", &for_ioctl_alone(1), REFUSE).add("openat", &for_ioctl_alone(2), REFUSE);
    if gaps.truncation {
        // O_TRUNC, with O_RDONLY.
        let flags = |index| [when(index, |it, mode| it & 0o1003 == mode, &[0o1000])];
        rules.add("open", &flags(1), REFUSE).add("openat", &flags(2), REFUSE);
        rules.add("truncate", &[], REFUSE);
    }
    if gaps.socket_paths {
        rules.add("socket", &[], REFUSE).add("socketpair", &[when(1, has, &[2])], REFUSE);
    }
    if gaps.signals {
        rules
            .add("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", &[], REFUSE)
            .add("fcntl", &[when(1, is, &[8, 15])], REFUSE)
            .add("ioctl", &[when(1, is, &[0x8901, 0x8902])], REFUSE)
            .add("pidfd_send_signal", &[], UNSUPPORTED);
    }
    rules
}

/// A command's filter, as the tiers ask for it.
#[derive(Default)]
struct Launch {
    profile: Option<(Filter, Source)>,
    shared_host: Option<Gaps>,
    /// `--allow-syscall`, `--explain`, `--workspace cow`, and affinity as the CPU limit.
    has_every_option: bool,
}

impl Launch {
    #[track_caller]
    fn check(self) {
        const TRACED: &str = "openat execve renameat2 fchmodat mount acct";
        let mut seccomp = Seccomp { profile: None, allow: Vec::new() };
        let mut extras = Extras { token: TOKEN, openat2: Openat2::Allowed, ..Extras::default() };
        let (mut options, mut traced) = (Rules::default(), Rules::default());
        if self.has_every_option {
            let allowed = ["ptrace", "clone", "shmget", "sched_setaffinity", "file_setattr"];
            let calls = allowed.map(|name| (name, None)).into_iter().chain([("socket", Some(17))]);
            seccomp.allow = calls
                .map(|(name, first_argument)| AllowedCall { name: name.into(), first_argument })
                .collect();
            extras.traced = TRACED.split(' ').filter_map(names::number).collect();
            (extras.fixed_affinity, extras.notifies_renames) = (true, true);
            (extras.notifies_allocations, extras.openat2) = (true, Openat2::Emulated);
            options.add("openat2", &[], UNSUPPORTED);
            options.add("sched_setaffinity", &[], REFUSE).add(&allowed.join(" "), &[], ALLOW);
            options.add("socket", &[when(0, is, &[17])], ALLOW);
            traced = with_token("execve exit_group");
            traced.add("renameat2", &[], ALLOW).add(TRACED, &[], SECCOMP_RET_TRACE);
        }
        let (launcher, list) = match self.profile {
            Some((filter, source)) => {
                seccomp.profile = Some(filter);
                (with_token("execve exit_group"), source)
            }
            None => (Rules::default(), Source::read("default")),
        };
        let floor = Source::read("floor");
        let process = self.shared_host.map(|_| Source::read("process"));
        let stopgaps = self.shared_host.map(stopgaps).unwrap_or_default();

        let expected = |call: &Call| {
            let barriers = [&floor].into_iter().chain(&process).map(|it| it.answer(call));
            let answer = (barriers.into_iter().find(|&answer| answer != ALLOW))
                .or_else(|| [&stopgaps, &options, &launcher].iter().find_map(|it| it.answer(call)))
                .unwrap_or_else(|| list.answer(call));
            traced.answer(call).filter(|_| answer == ALLOW).unwrap_or(answer)
        };
        let mut rules = vec![&floor.rules, &stopgaps, &options, &launcher, &list.rules, &traced];
        rules.extend(process.as_ref().map(|process| &process.rules));
        let program = seccomp::for_command_on(&seccomp, &extras, self.shared_host).unwrap();
        assert_both_forms_agree(program, &extras, &rules, expected);
    }
}

/// A profile that has every comparison and every action, and its model.
fn profile(default_action: &str, default: u32) -> (Filter, Source) {
    // libseccomp compares the halves one after the other.
    const WIDE: u64 = 5 << 32 | 7;
    type Comparison = (&'static str, &'static str, fn(u64, u64) -> bool);
    let comparisons: [Comparison; 7] = [
        ("read", "EQ", equals),
        ("write", "NE", |it, value| it != value),
        ("close", "LT", |it, value| it < value),
        ("lseek", "LE", |it, value| it <= value),
        ("dup", "GT", |it, value| it > value),
        ("dup3", "GE", |it, value| it >= value),
        ("fcntl", "MASKED_EQ", |it, value| it & value == value),
    ];
    let (mut entries, mut rules) = (Vec::new(), Rules::default());
    for (index, (name, operator, holds)) in (0..6).cycle().zip(comparisons) {
        let op = format!("SCMP_CMP_{operator}");
        let args = json!([{"index": index, "op": op, "value": WIDE, "valueTwo": WIDE}]);
        entries
            .push(json!({"name": name, "action": "SCMP_ACT_ERRNO", "errnoRet": 5, "args": args}));
        rules.add(name, &[when(index, holds, &[WIDE])], errno(5));
    }
    for (calls, action, answer) in [
        ("openat clone clone3 mount ioctl socket seccomp renameat2 fchmodat2", "ALLOW", ALLOW),
        ("getpid unshare", "LOG", SECCOMP_RET_LOG),
        ("getuid", "ERRNO", REFUSE),
        ("getgid", "TRACE", SECCOMP_RET_TRACE | 1),
        ("getsid", "TRAP", SECCOMP_RET_TRAP),
        ("gettid", "KILL", libc::SECCOMP_RET_KILL_THREAD),
        ("execve", "KILL_PROCESS", KILL),
    ] {
        let names: Vec<_> = calls.split(' ').collect();
        entries.push(json!({"names": names, "action": format!("SCMP_ACT_{action}")}));
        rules.add(calls, &[], answer);
    }
    let json = json!({
        "defaultAction": default_action, "architectures": ["SCMP_ARCH_X86"], "syscalls": entries,
    });
    (from_json(&json.to_string(), &[]).unwrap(), Source::new(rules, default))
}

#[test]
fn the_default_filter() {
    Launch::default().check();
    Launch { has_every_option: true, ..Launch::default() }.check();
}

#[test]
fn the_process_tiers_filter_for_each_landlock_abi() {
    for abi in [2, 3, 6, 9] {
        let gaps = Gaps { truncation: abi < 3, signals: abi < 6, socket_paths: abi < 9 };
        Launch { shared_host: Some(gaps), has_every_option: abi == 9, profile: None }.check();
    }
}

#[test]
fn a_profile_on_the_floor() {
    let refusing = || Some(profile("SCMP_ACT_ERRNO", REFUSE));
    Launch { profile: refusing(), ..Launch::default() }.check();
    Launch { profile: refusing(), has_every_option: true, shared_host: None }.check();

    let gaps = Gaps { truncation: true, signals: true, socket_paths: true };
    for shared_host in [None, Some(gaps)] {
        let profile = Some(profile("SCMP_ACT_ALLOW", ALLOW));
        Launch { profile, shared_host, has_every_option: false }.check();
    }
}

#[test]
fn the_reapers_filter_for_each_duty() {
    let source = Source::read("reaper");
    for duty in ["", "traces", "lends sockets", "keeps a call", "on gVisor", "all"] {
        let mut added = Rules::default();
        let mut has_duty = |name, calls| {
            [name, "all"].contains(&duty).then(|| added.add(calls, &[], ALLOW)).is_some()
        };
        let program = seccomp::for_reaper(Duties {
            traces: has_duty("traces", "ptrace process_vm_readv readlink readlinkat"),
            lends_sockets: has_duty("lends sockets", "socket fcntl"),
            is_subreaper: has_duty(
                "keeps a call",
                "fcntl getdents64 getpid getrusage openat2 pread64",
            ),
            is_on_gvisor: has_duty("on gVisor", "openat ioctl"),
        });
        assert_agrees(&program, &[&source.rules], |call| {
            added.native_answer(call).unwrap_or_else(|| source.answer(call))
        });
    }
}

#[test]
fn the_supervisors_filter() {
    let [own, default] = ["supervisor", "default"].map(Source::read);
    for serves_sandbox in [false, true] {
        let mut added = Rules::default();
        if serves_sandbox {
            added.add("process_vm_readv pidfd_getfd setns", &[], ALLOW);
            added.add("open_tree move_mount mount_setattr fsopen fsconfig fsmount", &[], ALLOW);
            added.add("keyctl", &[when(0, is, &[1])], ALLOW);
        }
        let rules = [&own.rules, &added, &default.rules];
        assert_agrees(&seccomp::for_supervisor(serves_sandbox), &rules, |call| {
            match own.answer(call) {
                ALLOW => added.answer(call).unwrap_or_else(|| default.answer(call)),
                refusal => refusal,
            }
        });
    }
}

#[test]
fn the_filters_of_the_gateway_runsc_and_the_jailer() {
    let gateway = Source::read("gateway");
    let program = Program::from_bytes(seccomp::GATEWAY);
    assert_agrees(&program, &[&gateway.rules], |call| gateway.answer(call));

    let runsc = Source::read("runsc");
    for notifies_renames in [false, true] {
        let extras = Extras { notifies_renames, ..Extras::default() };
        let program = Program::from_bytes(seccomp::RUNSC);
        assert_both_forms_agree(program, &extras, &[&runsc.rules], |call| runsc.answer(call));
    }
    assert_both_forms_agree(seccomp::none(), &Extras::default(), &[], |_| ALLOW);
}

/// The token is all that this prefix looks at, so it passes on any ABI.
fn containers_prefix() -> Rules {
    with_token("execve exit_group sendmsg seccomp accept4 readv close_range capset prlimit64")
}

#[test]
fn a_policys_filter_in_a_container() {
    let (prefix, floor, list) =
        (containers_prefix(), Source::read("floor"), Source::read("default"));
    // No supervisor is there to carry it out.
    let mut absent = Rules::default();
    absent.add("openat2", &[], UNSUPPORTED);
    let program = crate::program(None, Vec::new());
    let loaded = Program::from_bytes(&Loadable::new(&program, 0, TOKEN).unwrap().bytes);
    assert_agrees(&loaded, &[&prefix, &floor.rules, &list.rules], |call| {
        prefix.answer(call).or(absent.native_answer(call)).unwrap_or_else(|| {
            match floor.answer(call) {
                ALLOW => list.answer(call),
                stopped => stopped,
            }
        })
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_containers_own_filter_on_the_abis_that_it_lists() {
    let prefix = containers_prefix();
    for (listed, has_others) in
        [(json!([]), false), (json!(["SCMP_ARCH_X86", "SCMP_ARCH_X32"]), true)]
    {
        let source = json!({
            "defaultAction": "SCMP_ACT_ERRNO", "architectures": listed,
            "syscalls": [{"names": ["mkdir"], "action": "SCMP_ACT_ALLOW"}],
        });
        let loadable = prepare(&serde_json::from_value(source).unwrap(), None, TOKEN);
        assert_agrees(&Program::from_bytes(&loadable.unwrap().bytes), &[&prefix], |call| {
            prefix.answer(call).unwrap_or(match (call.arch, call.number) {
                (_, 424..1024) => UNSUPPORTED,
                (NATIVE_ARCH, 83) => ALLOW,
                (NATIVE_ARCH, ..X32 | u32::MAX) => REFUSE,
                _ if !has_others => KILL,
                (I386, 39) | (NATIVE_ARCH, 0x4000_0053) => ALLOW,
                (I386 | NATIVE_ARCH, _) => REFUSE,
                _ => KILL,
            })
        });
    }
}

/// Names are the one thing that the model takes from libseccomp.
#[test]
fn names_have_the_numbers_of_the_kernels_headers() {
    let macros = ["-E", "-dM", "-include", "asm/unistd.h", "-x", "c", "/dev/null"];
    let output = Command::new("cc").args(macros).output().unwrap();
    let mut compared = 0;
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        if let Some((name, number)) =
            line.strip_prefix("#define __NR_").and_then(|rest| rest.split_once(' '))
            && let Ok(number) = number.parse()
            && names::exists(name)
        {
            assert_eq!(names::number(name), Some(number), "{name}");
            compared += 1;
        }
    }
    assert!(compared > 250, "only {compared} calls are defined");
}

/// Ways of getting one instruction wrong.
fn mutants(right: Instruction) -> Vec<Instruction> {
    let Instruction { code, skip_if_true, skip_if_false, operand } = right;
    let mut wrong = Vec::new();
    if code == RETURN {
        wrong.push(Instruction { operand: if operand == ALLOW { REFUSE } else { ALLOW }, ..right });
    }
    if skip_if_true != skip_if_false {
        wrong.push(Instruction {
            skip_if_true: skip_if_false,
            skip_if_false: skip_if_true,
            ..right
        });
        wrong.extend(
            (code == JUMP_IF_EQUAL).then_some(Instruction { operand: operand ^ 1, ..right }),
        );
    }
    if code == JUMP_IF_ANY_SET {
        let bits = (0..32).map(|number| 1 << number).filter(|bit| operand & bit != 0);
        wrong.extend(bits.map(|bit| Instruction { operand: operand & !bit, ..right }));
    }
    wrong
}

#[test]
fn any_one_wrong_verdict_branch_or_value_is_caught() {
    for (name, bytes) in [("floor", seccomp::FLOOR), ("default", seccomp::DEFAULT)] {
        let (right, source) = (Program::from_bytes(bytes), Source::read(name));
        let calls = calls(&right, &[&source.rules]);
        let mut expected: Vec<_> = calls.iter().map(|call| (call, source.answer(call))).collect();
        let mut caught = 0;
        for (at, &instruction) in right.instructions().iter().enumerate() {
            for mutant in mutants(instruction) {
                let mut wrong = right.clone();
                wrong.0[at] = mutant;
                let shows = |&(call, answer): &(&Call, u32)| run(&wrong, call) != Some(answer);
                let Some(witness) = expected.iter().position(shows) else {
                    panic!("{name}: instruction {at} can be {mutant:x?}, and no call shows it")
                };
                // The next instruction is most likely about the same call.
                expected.rotate_left(witness);
                caught += 1;
            }
        }
        assert!(caught > 100, "{name} has only {caught} mutants");
    }
}
