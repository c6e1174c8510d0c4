//! Shrinks what libseccomp writes. Only the build script includes this file.
//!
//! The kernel compiles a filter to machine code on every load, at a cost that follows its length.
//! libseccomp tests for each call on its own, although long runs of numbers fare alike. This keeps
//! its tests of arguments, shortened, and reaches them through a search over those runs.

use std::collections::BTreeSet;

use super::bpf::{
    AND, ARGUMENTS, HEADER_LENGTH, Instruction, JUMP, JUMP_IF_ANY_SET, JUMP_IF_AT_LEAST,
    JUMP_IF_EQUAL, LOAD_WORD, NUMBER, Program, RETURN,
};

/// An instruction whose jumps lead to labels, which are indices in the original or beyond it.
struct Labelled {
    label: usize,
    instruction: Instruction,
    targets: [usize; 2],
}

/// `None` if the result would need a longer jump than BPF has.
pub(crate) fn compact(program: &Program) -> Option<Program> {
    let code = &shorten_masked_tests(program.instructions())?[..];
    let header = &code[..HEADER_LENGTH];
    let (arch, newest) = (header[1].operand, header[3].operand);
    let mut runs: Vec<(u32, usize)> = Vec::new();
    for number in 0..=newest {
        let entry = entry_point(code, header.len(), arch, number)?;
        if runs.last().is_none_or(|&(_, last)| last != entry) {
            runs.push((number, entry));
        }
    }

    // The header leaves the number in the accumulator.
    let mut output = Vec::new();
    search(&runs, code.len(), &mut output);
    let mut needed: BTreeSet<_> = runs.iter().map(|&(_, entry)| entry).collect();
    // Jumps only go forward, so one pass finds all that is reachable.
    while let Some(label) = needed.pop_first() {
        let targets = successors(code, label);
        needed.extend(targets.iter().filter(|_| code[label].code != RETURN));
        output.push(Labelled { label, instruction: code[label], targets });
    }

    let position = |label| output.iter().position(|item: &Labelled| item.label == label);
    let mut compacted = header.to_vec();
    for (index, item) in output.iter().enumerate() {
        let distance = |branch: usize| position(item.targets[branch])?.checked_sub(index + 1);
        let mut instruction = item.instruction;
        if instruction.code == JUMP {
            instruction.operand = distance(0)?.try_into().ok()?;
        } else if instruction.holds(0).is_some() {
            instruction.skip_if_true = distance(0)?.try_into().ok()?;
            instruction.skip_if_false = distance(1)?.try_into().ok()?;
        }
        compacted.push(instruction);
    }
    Some(Program(compacted))
}

/// libseccomp loads, masks and compares for each bit, and also for the half of an argument that its
/// mask leaves empty. Every instruction keeps its place here, and those that are skipped go later.
fn shorten_masked_tests(original: &[Instruction]) -> Option<Vec<Instruction>> {
    let mut code = original.to_vec();
    let is_target = |at: usize| {
        let mut jumps = (0..at).filter(|&from| is_jump(original[from]));
        jumps.any(|from| skips_to(original, from).contains(&at))
    };
    for at in (HEADER_LENGTH..code.len()).rev() {
        let Some(&[load, and, test]) = code[at..].first_chunk() else { continue };
        if [load.code, and.code, test.code] != [LOAD_WORD, AND, JUMP_IF_EQUAL]
            || and.operand != test.operand
            || is_target(at + 1)
            || is_target(at + 2)
        {
            continue;
        }
        let [if_set, mut if_clear] = successors(&code, at + 2);
        // What follows must not count on the masked value.
        if ![if_set, if_clear].iter().all(|&next| [LOAD_WORD, RETURN].contains(&code[next].code)) {
            continue;
        }
        let mut bits = and.operand;
        if bits == 0 {
            code[at] =
                Instruction { code: JUMP, operand: (if_set - at - 1).try_into().ok()?, ..load };
        } else if bits.is_power_of_two() {
            if code[if_clear] == load
                && code[if_clear + 1].code == JUMP_IF_ANY_SET
                && let [also_if_set, if_all_clear] = successors(&code, if_clear + 1)
                && also_if_set == if_set
            {
                (bits, if_clear) = (bits | code[if_clear + 1].operand, if_all_clear);
            }
            code[at + 1] = Instruction {
                code: JUMP_IF_ANY_SET,
                skip_if_true: (if_set - at - 2).try_into().ok()?,
                skip_if_false: (if_clear - at - 2).try_into().ok()?,
                operand: bits,
            };
        }
    }
    Some(code)
}

fn is_jump(instruction: Instruction) -> bool {
    instruction.code == JUMP || instruction.holds(0).is_some()
}

/// Where control goes from `at`, if its test holds and if not, past any unconditional jumps.
fn successors(code: &[Instruction], at: usize) -> [usize; 2] {
    skips_to(code, at).map(|next| match code.get(next) {
        Some(instruction) if instruction.code == JUMP => successors(code, next)[0],
        _ => next,
    })
}

fn skips_to(code: &[Instruction], at: usize) -> [usize; 2] {
    let instruction = code[at];
    let skips = match instruction.code {
        JUMP => [instruction.operand as usize; 2],
        _ => [instruction.skip_if_true, instruction.skip_if_false].map(usize::from),
    };
    skips.map(|skip| at + 1 + skip)
}

/// Follows call `number` to its verdict, or to the first look at its arguments.
fn entry_point(code: &[Instruction], mut at: usize, arch: u32, number: u32) -> Option<usize> {
    let mut accumulator = number;
    loop {
        let instruction = *code.get(at)?;
        match (instruction.code, instruction.operand) {
            (RETURN, _) => return code.iter().rposition(|same| *same == instruction),
            (LOAD_WORD, ARGUMENTS..) => return Some(at),
            (LOAD_WORD, offset) => accumulator = if offset == NUMBER { number } else { arch },
            _ => {}
        }
        at = successors(code, at)[usize::from(instruction.holds(accumulator) == Some(false))];
    }
}

/// Appends a binary search over `runs`, and returns the label at which it starts.
fn search(runs: &[(u32, usize)], first_free_label: usize, output: &mut Vec<Labelled>) -> usize {
    if let [(_, entry)] = runs {
        return *entry;
    }
    let (below, above) = runs.split_at(runs.len() / 2);
    let index = output.len();
    let instruction = Instruction {
        code: JUMP_IF_AT_LEAST,
        skip_if_true: 0,
        skip_if_false: 0,
        operand: above[0].0,
    };
    output.push(Labelled { label: first_free_label + index, instruction, targets: [0; 2] });
    let if_below = search(below, first_free_label, output);
    output[index].targets = [search(above, first_free_label, output), if_below];
    first_free_label + index
}
