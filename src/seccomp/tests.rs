//! Checks the compiled filters against their sources, by running them on every call.

use super::{
    bpf::{X32_BIT, action},
    interpreter::{Call, NATIVE_ARCH, run},
    *,
};
use crate::plan::{
    AllowedCall,
    filter::{Filter, Test},
};

const TOKEN: [u64; 2] = [0x1111_2222_3333_4444, 0x5555_6666_7777_8888];

fn sources() -> [Filter; 2] {
    [
        include_str!("../../policies/seccomp/floor.toml"),
        include_str!("../../policies/seccomp/default.toml"),
    ]
    .map(|text| source::parse(text).unwrap())
}

fn program(profile: Option<Filter>, allow: Vec<AllowedCall>) -> Program {
    for_command(&Seccomp { profile, allow }, &Extras { token: TOKEN, ..Extras::default() }).unwrap()
}

fn from_json(json: &str, capabilities: &[String]) -> Result<Filter> {
    profile::parse(json, &profile::Context { capabilities, kernel: (6, 1) }, &mut Vec::new())
}

fn verdict(program: &Program, name: &str, arguments: [u64; 6]) -> u32 {
    run(program, &Call { arch: NATIVE_ARCH, number: names::number(name).unwrap(), arguments })
        .unwrap()
}

/// What the source says, read without libseccomp.
fn expected(filter: &Filter, name: &str, arguments: [u64; 6]) -> Verdict {
    let matching = filter.rules.iter().find(|rule| {
        rule.calls.iter().any(|call| call == name)
            && rule.conditions.iter().all(|condition| match condition.test {
                Test::MaskedEqual(mask) => {
                    arguments[condition.argument as usize] & mask == condition.value
                }
                other => panic!("the built-in filters do not use {other:?}"),
            })
    });
    matching.map_or(filter.default, |rule| rule.verdict)
}

/// Arguments that match each rule for `name`, that match with junk in the upper half, and that miss.
fn telling_arguments(filters: &[Filter], name: &str) -> Vec<[u64; 6]> {
    let mut cases = vec![[0; 6], [u64::MAX; 6]];
    for rule in filters
        .iter()
        .flat_map(|filter| &filter.rules)
        .filter(|rule| rule.calls.iter().any(|call| call == name))
    {
        let mut matching = [0; 6];
        rule.conditions
            .iter()
            .for_each(|condition| matching[condition.argument as usize] = condition.value);
        cases.extend([
            matching,
            matching.map(|value| value | 0xdead << 32),
            matching.map(|value| value + 1),
        ]);
    }
    cases
}

#[test]
fn the_default_program_agrees_with_its_sources_on_every_call() {
    let filters = sources();
    let [floor, default] = &filters;
    let program = program(None, Vec::new());
    let newest_listed = names::number("removexattrat").unwrap();
    for number in 0..1024 {
        let name = names::name(number).unwrap_or_default();
        for arguments in telling_arguments(&filters, &name) {
            let want = match expected(floor, &name, arguments) {
                Verdict::Allow if number > newest_listed => Verdict::UNSUPPORTED,
                Verdict::Allow => expected(default, &name, arguments),
                stopped => stopped,
            };
            let got = run(&program, &Call { arch: NATIVE_ARCH, number, arguments });
            assert_eq!(got, Some(action(want)), "{number} {name} {arguments:x?}");
        }
    }
}

#[test]
fn no_call_of_a_foreign_abi_is_allowed_even_by_a_profile_that_allows_all() {
    const I386: u32 = 0x4000_0003;
    const ARM: u32 = 0x4000_0028;
    let open = from_json(
        r#"{"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"]}"#,
        &[],
    )
    .unwrap();

    for program in [program(None, Vec::new()), program(Some(open), Vec::new())] {
        for number in 0..1024 {
            let x32 = cfg!(target_arch = "x86_64").then_some((NATIVE_ARCH, number | X32_BIT));
            for (arch, number) in [(I386, number), (ARM, number)].into_iter().chain(x32) {
                let got = run(&program, &Call { arch, number, arguments: [0; 6] });
                assert_eq!(got, Some(action(Verdict::KillProcess)), "{arch:x} {number:x}");
            }
        }
    }
}

#[test]
fn only_the_exact_token_passes_a_profile_that_lacks_execve() {
    let program = program(
        Some(from_json(r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#, &[]).unwrap()),
        Vec::new(),
    );
    let with = |[a, b]: [u64; 2]| verdict(&program, "execve", [0, 0, 0, 0, a, b]);
    assert_eq!(with(TOKEN), action(Verdict::Allow));
    for bit in [1, 1 << 40] {
        assert_eq!(with([TOKEN[0] ^ bit, TOKEN[1]]), action(Verdict::REFUSE));
        assert_eq!(with([TOKEN[0], TOKEN[1] ^ bit]), action(Verdict::REFUSE));
    }
    assert_eq!(
        verdict(&program, "kill", [0, 0, 0, 0, TOKEN[0], TOKEN[1]]),
        action(Verdict::REFUSE)
    );
}

#[test]
fn an_allowed_call_opens_only_itself_and_never_the_floor() {
    let allow = [("socket", Some(17)), ("ptrace", None), ("clone", None)]
        .map(|(name, first_argument)| AllowedCall { name: name.to_owned(), first_argument });
    let program = program(None, allow.to_vec());
    assert_eq!(verdict(&program, "ptrace", [9; 6]), action(Verdict::Allow));
    assert_eq!(verdict(&program, "socket", [17, 0, 0, 0, 0, 0]), action(Verdict::Allow));
    assert_eq!(verdict(&program, "socket", [40, 0, 0, 0, 0, 0]), action(Verdict::REFUSE));
    assert_eq!(verdict(&program, "clone", [0x1000_0000, 0, 0, 0, 0, 0]), action(Verdict::REFUSE));
}

#[test]
fn a_profiles_conditions_select_its_rules() {
    let json = r#"{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [
        {"names": ["chroot"], "action": "SCMP_ACT_ALLOW", "includes": {"caps": ["CAP_SYS_CHROOT"]}},
        {"names": ["acct"], "action": "SCMP_ACT_ALLOW", "excludes": {"caps": ["CAP_SYS_CHROOT"]}},
        {"names": ["sync"], "action": "SCMP_ACT_ALLOW", "includes": {"arches": ["s390x"]}},
        {"names": ["getpid"], "action": "SCMP_ACT_ALLOW", "includes": {"arches": ["amd64", "arm64"], "minKernel": "4.8"}},
        {"names": ["getuid"], "action": "SCMP_ACT_ALLOW", "includes": {"minKernel": "6.10"}},
        {"name": "no_such_call", "action": "SCMP_ACT_ALLOW", "args": null, "comment": ""}]}"#;
    let allowed = |capabilities: &[String]| -> Vec<String> {
        from_json(json, capabilities)
            .unwrap()
            .rules
            .into_iter()
            .flat_map(|rule| rule.calls)
            .collect()
    };
    assert_eq!(allowed(&[]), ["acct", "getpid"]);
    assert_eq!(allowed(&["CAP_SYS_CHROOT".to_owned()]), ["chroot", "getpid"]);
}

#[test]
fn calls_newer_than_a_profile_look_absent() {
    let json = r#"{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": ["read"], "action": "SCMP_ACT_ALLOW"}]}"#;
    let program = program(Some(from_json(json, &[]).unwrap()), Vec::new());
    assert_eq!(verdict(&program, "faccessat2", [0; 6]), action(Verdict::UNSUPPORTED));
    assert_eq!(verdict(&program, "faccessat", [0; 6]), action(Verdict::REFUSE));
}

#[test]
fn a_profile_reads_alike_in_any_letter_case_and_a_typo_is_an_error() {
    let clean = r#"{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": ["read"], "action": "SCMP_ACT_ALLOW",
        "args": [{"index": 0, "value": 3, "valueTwo": 1, "op": "SCMP_CMP_MASKED_EQ"}]}]}"#;
    let filter = from_json(clean, &[]).unwrap();
    assert_eq!(from_json(&clean.to_uppercase(), &[]).unwrap(), filter);
    assert_eq!(from_json(&clean.to_lowercase(), &[]).unwrap(), filter);
    for (right, wrong, named) in [
        ("args", "arg", "`arg`"),
        ("ALLOW", "ALOW", "SCMP_ACT_ALLOW"),
        ("\": 0", "\": 6", "argument 6"),
    ] {
        let error = from_json(&clean.replace(right, wrong), &[]).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}
