//! Compiled filters, and the few edits that combine them without compiling again.
//!
//! A program that does not return falls through into whatever follows it, so fragments are joined
//! by concatenation. Each fragment loads what it tests, and assumes nothing of the accumulator.

use crate::plan::filter::Verdict;

pub(super) const LOAD_WORD: u16 = 0x20;
pub(super) const AND: u16 = 0x54;
pub(super) const JUMP: u16 = 0x05;
pub const JUMP_IF_EQUAL: u16 = 0x15;
pub(super) const JUMP_IF_GREATER: u16 = 0x25;
pub(super) const JUMP_IF_AT_LEAST: u16 = 0x35;
pub const JUMP_IF_ANY_SET: u16 = 0x45;
pub const RETURN: u16 = 0x06;

// Offsets in `struct seccomp_data`.
pub(super) const NUMBER: u32 = 0;
const ARCH: u32 = 4;
pub(super) const ARGUMENTS: u32 = 16;

pub(super) const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
pub(super) const AUDIT_ARCH_AARCH64: u32 = 0xc000_00b7;

/// Set in the number of every call of the x32 ABI, which shares x86-64's architecture value.
pub(super) const X32_BIT: u32 = 0x4000_0000;

/// The length of [`Program::only_native`].
pub(super) const HEADER_LENGTH: usize = 8;

/// The kernel's `struct sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub code: u16,
    pub skip_if_true: u8,
    pub skip_if_false: u8,
    pub operand: u32,
}

impl Instruction {
    /// The outcome of its test, if it is a conditional jump.
    pub fn holds(self, accumulator: u32) -> Option<bool> {
        match self.code {
            JUMP_IF_EQUAL => Some(accumulator == self.operand),
            JUMP_IF_GREATER => Some(accumulator > self.operand),
            JUMP_IF_AT_LEAST => Some(accumulator >= self.operand),
            JUMP_IF_ANY_SET => Some(accumulator & self.operand != 0),
            _ => None,
        }
    }
}

const fn plain(code: u16, operand: u32) -> Instruction {
    Instruction { code, skip_if_true: 0, skip_if_false: 0, operand }
}

const fn branch(code: u16, operand: u32, skip_if_true: u8, skip_if_false: u8) -> Instruction {
    Instruction { code, skip_if_true, skip_if_false, operand }
}

/// The value that a filter returns for `verdict`.
pub fn action(verdict: Verdict) -> u32 {
    match verdict {
        Verdict::Allow => libc::SECCOMP_RET_ALLOW,
        Verdict::Log => libc::SECCOMP_RET_LOG,
        Verdict::Errno(errno) => libc::SECCOMP_RET_ERRNO | u32::from(errno),
        Verdict::Trace(message) => libc::SECCOMP_RET_TRACE | u32::from(message),
        Verdict::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Verdict::Trap => libc::SECCOMP_RET_TRAP,
        Verdict::KillThread => libc::SECCOMP_RET_KILL_THREAD,
        Verdict::KillProcess => libc::SECCOMP_RET_KILL_PROCESS,
    }
}

#[derive(Clone, Debug)]
pub struct Program(pub Vec<Instruction>);

impl Program {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let decode = |&[c0, c1, skip_if_true, skip_if_false, k0, k1, k2, k3]: &[u8; 8]| {
            let operand = u32::from_ne_bytes([k0, k1, k2, k3]);
            branch(u16::from_ne_bytes([c0, c1]), operand, skip_if_true, skip_if_false)
        };
        Self(bytes.as_chunks().0.iter().map(decode).collect())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.len() * 8);
        for instruction in &self.0 {
            bytes.extend(instruction.code.to_ne_bytes());
            bytes.extend([instruction.skip_if_true, instruction.skip_if_false]);
            bytes.extend(instruction.operand.to_ne_bytes());
        }
        bytes
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.0
    }

    pub fn append(&mut self, next: &Self) {
        self.0.extend_from_slice(&next.0);
    }

    /// Appends: call `number` gets `verdict`.
    pub fn decide(&mut self, number: u32, verdict: Verdict) {
        self.0.extend([
            plain(LOAD_WORD, NUMBER),
            branch(JUMP_IF_EQUAL, number, 0, 1),
            plain(RETURN, action(verdict)),
        ]);
    }

    /// Appends: call `number` gets `verdict` if an argument, an `int`, is `value` under `mask`.
    pub(crate) fn decide_if(
        &mut self,
        number: u32,
        argument: u32,
        mask: u32,
        value: u32,
        verdict: Verdict,
    ) {
        self.0.extend([
            plain(LOAD_WORD, NUMBER),
            branch(JUMP_IF_EQUAL, number, 0, 4),
            plain(LOAD_WORD, ARGUMENTS + 8 * argument),
            plain(AND, mask),
            branch(JUMP_IF_EQUAL, value, 0, 1),
            plain(RETURN, action(verdict)),
        ]);
    }

    /// Appends: every call gets `verdict`.
    pub(crate) fn decide_rest(&mut self, verdict: Verdict) {
        self.0.push(plain(RETURN, action(verdict)));
    }

    /// Allows the calls at which our own tracer would stop, for a process that has none.
    pub(crate) fn allow_traced(&mut self) {
        let traced = plain(RETURN, action(Verdict::Trace(0)));
        for instruction in self.0.iter_mut().filter(|instruction| **instruction == traced) {
            instruction.operand = action(Verdict::Allow);
        }
    }

    /// Allows `numbers` ahead of the program's own rules, but after its check of the ABI.
    pub(crate) fn allow_first(&mut self, numbers: impl Iterator<Item = u32>) {
        let rules = self.0.split_off(HEADER_LENGTH);
        numbers.for_each(|number| self.decide(number, Verdict::Allow));
        self.0.extend(rules);
    }

    /// The start of every program: a call of another ABI kills the process, and one above
    /// `newest` is unsupported.
    pub(crate) fn only_native(arch: u32, newest: u32) -> Self {
        let header: [_; HEADER_LENGTH] = [
            plain(LOAD_WORD, ARCH),
            branch(JUMP_IF_EQUAL, arch, 0, 4),
            plain(LOAD_WORD, NUMBER),
            branch(JUMP_IF_GREATER, newest, 0, 4),
            // -1 is no call at all. Tracers use it to skip one.
            branch(JUMP_IF_EQUAL, u32::MAX, 2, 0),
            branch(JUMP_IF_GREATER, X32_BIT - 1, 0, 1),
            plain(RETURN, action(Verdict::KillProcess)),
            plain(RETURN, action(Verdict::UNSUPPORTED)),
        ];
        Self(header.into())
    }

    /// A start for a program of several ABIs, which number their recent calls alike.
    pub(crate) fn unsupported_above(newest: u32) -> Self {
        // Beyond it lie x32's calls and those that are private to Arm.
        const END_OF_SHARED: u32 = 1024;
        Self(vec![
            plain(LOAD_WORD, NUMBER),
            branch(JUMP_IF_GREATER, newest, 0, 2),
            branch(JUMP_IF_AT_LEAST, END_OF_SHARED, 1, 0),
            plain(RETURN, action(Verdict::UNSUPPORTED)),
        ])
    }

    /// A start that answers `seccomp`, call `number` of `arch`, as the kernel does under a listener
    /// when it is asked for another: with `EBUSY`, or with `EFAULT` if there is no program, which
    /// is how runsc and libseccomp test for the flag.
    pub(crate) fn no_further_listener(arch: u32, number: u32) -> Self {
        const NEW_LISTENER: u32 = 8;
        const FAULT: Verdict = Verdict::Errno(14);
        const BUSY: Verdict = Verdict::Errno(16);
        Self(vec![
            plain(LOAD_WORD, ARCH),
            branch(JUMP_IF_EQUAL, arch, 0, 11),
            plain(LOAD_WORD, NUMBER),
            branch(JUMP_IF_EQUAL, number, 0, 9),
            plain(LOAD_WORD, ARGUMENTS + 8),
            plain(AND, NEW_LISTENER),
            branch(JUMP_IF_EQUAL, 0, 6, 0),
            plain(LOAD_WORD, ARGUMENTS + 16),
            branch(JUMP_IF_EQUAL, 0, 0, 3),
            plain(LOAD_WORD, ARGUMENTS + 20),
            branch(JUMP_IF_EQUAL, 0, 0, 1),
            plain(RETURN, action(FAULT)),
            plain(RETURN, action(BUSY)),
        ])
    }

    /// Appends: call `number` is allowed if its last two arguments are `token`.
    pub fn allow_with_token(&mut self, number: u32, token: [u64; 2]) {
        self.allow_if(number, ARGUMENTS + 4 * 8, token.map(u64::to_ne_bytes).as_flattened());
    }

    /// Appends: call `number` is allowed if its first argument, an `int`, is `value`.
    pub(crate) fn allow_with_first_argument(&mut self, number: u32, value: u32) {
        self.allow_if(number, ARGUMENTS, &value.to_le_bytes());
    }

    /// Appends: call `number` is allowed if its data holds `expected` at `offset`.
    fn allow_if(&mut self, number: u32, offset: u32, expected: &[u8]) {
        let words = expected.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word));
        let tests: Vec<_> =
            [(NUMBER, number)].into_iter().chain((offset..).step_by(4).zip(words)).collect();
        // Built from the end, because a failed test skips all that follows it.
        let mut fragment = vec![plain(RETURN, action(Verdict::Allow))];
        for ((offset, word), rest) in tests.into_iter().rev().zip((1..).step_by(2)) {
            fragment.extend([branch(JUMP_IF_EQUAL, word, 0, rest), plain(LOAD_WORD, offset)]);
        }
        self.0.extend(fragment.into_iter().rev());
    }

    /// Hands every refusal to a listener, which answers it and so can report it.
    pub(crate) fn notify_refusals(&mut self) {
        let refusals = [Verdict::REFUSE, Verdict::UNSUPPORTED].map(|it| plain(RETURN, action(it)));
        for instruction in self.0.iter_mut().filter(|instruction| refusals.contains(instruction)) {
            instruction.operand = libc::SECCOMP_RET_USER_NOTIF;
        }
    }

    /// Appends: call `number` of `arch` gets `verdict`. For use ahead of the check of the ABI.
    pub(crate) fn decide_on(&mut self, arch: u32, number: u32, verdict: Verdict) {
        self.0.extend([plain(LOAD_WORD, ARCH), branch(JUMP_IF_EQUAL, arch, 0, 3)]);
        self.decide(number, verdict);
    }

    /// Makes every call that the program would allow go on to the next fragment instead.
    pub(crate) fn defer_allowed(&mut self) {
        for (instruction, distance_to_end) in self.0.iter_mut().rev().zip(0..) {
            if *instruction == plain(RETURN, action(Verdict::Allow)) {
                *instruction = plain(JUMP, distance_to_end);
            }
        }
    }
}
