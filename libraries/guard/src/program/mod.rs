//! A [`Filter`] as a cgroup device program. Pure code generation, tested in an interpreter.

use gpuguard_core::{Exemptions, Filter};

// Opcodes, from the kernel's instruction set.
const LOAD_WORD: u8 = 0x61;
const SET: u8 = 0xb7;
const SET_32: u8 = 0xb4;
const COPY_32: u8 = 0xbc;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const SKIP: u8 = 0x05;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_IF_UNEQUAL: u8 = 0x55;
const SKIP_IF_REGISTERS_DIFFER: u8 = 0x5d;
const SKIP_IF_ABOVE: u8 = 0x25;
const SKIP_IF_BELOW: u8 = 0xa5;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

const GET_CURRENT_UID_GID: u32 = 15;
const CHARACTER_DEVICE: u32 = 2;
const MKNOD: u32 = 1;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const SCRATCH: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;
const UID: u8 = 5;

#[derive(Default)]
struct Code(Vec<u8>);

impl Code {
    fn emit(&mut self, opcode: u8, target: u8, source: u8, offset: i16, immediate: u32) {
        let is_little = cfg!(target_endian = "little");
        let registers = if is_little { source << 4 | target } else { target << 4 | source };
        self.0.extend([opcode, registers]);
        self.0.extend(offset.to_ne_bytes());
        self.0.extend(immediate.to_ne_bytes());
    }

    /// Two instructions.
    fn verdict(&mut self, allow: bool) {
        self.emit(SET, RESULT, 0, 0, allow.into());
        self.emit(EXIT, 0, 0, 0, 0);
    }

    fn allow_if_holds(&mut self, register: u8, id: u32) {
        // Through a register, since an immediate from 2^31 up would be taken as negative.
        self.emit(SET_32, SCRATCH, 0, 0, id);
        self.emit(SKIP_IF_REGISTERS_DIFFER, register, SCRATCH, 2, 0);
        self.verdict(true);
    }
}

/// Gives `None` for a filter with more ranges than a jump can cross, which is thousands.
pub fn generate(filter: &Filter, exempt: &Exemptions) -> Option<Vec<u8>> {
    let mut code = Code::default();
    // The context is three words: access << 16 | type, major, minor.
    code.emit(LOAD_WORD, SCRATCH, CONTEXT, 0, 0);
    code.emit(AND, SCRATCH, 0, 0, 0xffff);
    code.emit(SKIP_IF_EQUAL, SCRATCH, 0, 2, CHARACTER_DEVICE);
    code.verdict(true);
    // Making a node opens nothing, and NVIDIA's setuid helper makes missing ones for any user.
    code.emit(LOAD_WORD, SCRATCH, CONTEXT, 0, 0);
    code.emit(SHIFT_RIGHT, SCRATCH, 0, 0, 16);
    code.emit(SKIP_IF_UNEQUAL, SCRATCH, 0, 2, MKNOD);
    code.verdict(true);

    code.emit(LOAD_WORD, MAJOR, CONTEXT, 4, 0);
    code.emit(LOAD_WORD, MINOR, CONTEXT, 8, 0);
    for (ranges_after, range) in filter.denied.iter().enumerate().rev() {
        code.emit(SKIP_IF_UNEQUAL, MAJOR, 0, 3, range.major);
        code.emit(SKIP_IF_BELOW, MINOR, 0, 2, range.first);
        code.emit(SKIP_IF_ABOVE, MINOR, 0, 1, range.last);
        code.emit(SKIP, 0, 0, i16::try_from(ranges_after * 4 + 2).ok()?, 0);
    }
    code.verdict(true);

    // Only a denied device comes this far, so no other open pays for the list of accounts.
    if *exempt != Exemptions::default() {
        code.emit(CALL, 0, 0, 0, GET_CURRENT_UID_GID);
        code.emit(COPY_32, UID, RESULT, 0, 0);
        exempt.uids.iter().for_each(|uid| code.allow_if_holds(UID, uid.0));
        code.emit(SHIFT_RIGHT, RESULT, 0, 0, 32);
        exempt.gids.iter().for_each(|&gid| code.allow_if_holds(RESULT, gid));
    }
    code.verdict(false);
    Some(code.0)
}

#[cfg(test)]
mod tests;
