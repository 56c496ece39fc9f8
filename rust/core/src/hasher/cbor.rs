//! A block in canonical CBOR (RFC 8949): definite lengths, and the shortest form of each number.

use super::ints::{Encoded, write_varying};
use crate::chain::BlockHash;

const UNSIGNED: u8 = 0 << 5;
const NEGATIVE: u8 = 1 << 5;
const BYTES: u8 = 2 << 5;
const TEXT: u8 = 3 << 5;
const ARRAY: u8 = 4 << 5;
const NULL: u8 = 0xf6;

pub fn write_block(out: &mut Vec<u8>, parent: &BlockHash, block: &[i32], next_tokens: &[i32]) {
    write_head(out, ARRAY, 3);
    write_head(out, BYTES, parent.len() as u32);
    out.extend(parent);
    write_head(out, ARRAY, block.len() as u32);
    write_ints(out, block);
    if !next_tokens.is_empty() {
        write_head(out, ARRAY, 1 + next_tokens.len() as u32);
    }
    out.push(NULL);
    write_ints(out, next_tokens);
}

pub fn text(text: &str) -> Vec<u8> {
    let mut out = Vec::new();
    write_head(&mut out, TEXT, text.len() as u32);
    out.extend(text.as_bytes());
    out
}

fn write_ints(out: &mut Vec<u8>, ints: &[i32]) {
    write_varying(out, ints, |int| match u32::try_from(int) {
        Ok(value) => head(UNSIGNED, value),
        Err(_) => head(NEGATIVE, (-1 - int).cast_unsigned()),
    });
}

fn write_head(out: &mut Vec<u8>, major_type: u8, value: u32) {
    let (bytes, width) = head(major_type, value);
    out.extend(&bytes[..width]);
}

/// A value below 24 fits in the first byte. A larger one follows it, in 1, 2 or 4 bytes.
fn head(major_type: u8, value: u32) -> Encoded {
    let form = usize::from(value > 23) + usize::from(value > 0xff) + usize::from(value > 0xffff);
    let first = major_type | [value as u8, 24, 25, 26][form];
    let [a, b, c, d] = (value << [0, 24, 16, 0][form]).to_be_bytes();
    ([first, a, b, c, d], [1, 2, 3, 5][form])
}
