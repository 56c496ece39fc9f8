//! The opcodes that CPython's pickler picks for a block, under protocol 5.

use super::ints::write_varying;
use crate::chain::BlockHash;

const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MEMOIZE: u8 = 0x94;
const NONE: u8 = b'N';
const MARK: u8 = b'(';
const TUPLE: u8 = b't';
const TUPLE1: u8 = 0x85;
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const SHORT_BINBYTES: u8 = b'C';
const SHORT_BINUNICODE: u8 = 0x8c;

pub fn write_block(out: &mut Vec<u8>, parent: &BlockHash, block: &[i32], next_tokens: &[i32]) {
    write_frame(out, |out| {
        write_tuple(out, 3, |out| {
            write_short(out, SHORT_BINBYTES, parent);
            write_tuple(out, block.len(), |out| write_ints(out, block));
            if next_tokens.is_empty() {
                out.push(NONE);
            } else {
                write_tuple(out, 1 + next_tokens.len(), |out| {
                    out.push(NONE);
                    write_ints(out, next_tokens);
                });
            }
        });
    });
}

pub fn short_text(text: &str) -> Vec<u8> {
    let mut out = Vec::new();
    write_frame(&mut out, |out| {
        write_short(out, SHORT_BINUNICODE, text.as_bytes())
    });
    out
}

fn write_frame(out: &mut Vec<u8>, write_value: impl FnOnce(&mut Vec<u8>)) {
    out.extend([PROTO, 5, FRAME]);
    out.extend(0u64.to_le_bytes());
    let start = out.len();
    write_value(out);
    out.push(STOP);
    let length = (out.len() - start) as u64;
    out[start - 8..start].copy_from_slice(&length.to_le_bytes());
}

fn write_short(out: &mut Vec<u8>, opcode: u8, bytes: &[u8]) {
    out.extend([opcode, bytes.len() as u8]);
    out.extend(bytes);
    out.push(MEMOIZE);
}

/// Tuples of one to three items have opcodes of their own. None here is empty.
fn write_tuple(out: &mut Vec<u8>, len: usize, write_items: impl FnOnce(&mut Vec<u8>)) {
    if len <= 3 {
        write_items(out);
        out.extend([TUPLE1 + (len as u8 - 1), MEMOIZE]);
    } else {
        out.push(MARK);
        write_items(out);
        out.extend([TUPLE, MEMOIZE]);
    }
}

fn write_ints(out: &mut Vec<u8>, ints: &[i32]) {
    const FORMS: [(u8, usize); 3] = [(BININT1, 2), (BININT2, 3), (BININT, 5)];
    write_varying(out, ints, |int| {
        let bits = int.cast_unsigned();
        let (opcode, width) = FORMS[usize::from(bits > 0xff) + usize::from(bits > 0xffff)];
        let [a, b, c, d] = int.to_le_bytes();
        ([opcode, a, b, c, d], width)
    });
}
